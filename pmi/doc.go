// Package pmi gives a process its place in a parallel job: its rank, the job's
// size, a key-value store and a barrier. It speaks PMI-1 to MPICH's mpiexec and
// PMI-2 to Slurm's srun --mpi=pmi2. With no launcher the process is a job of one.
//
// The store is for bootstrapping: each rank puts its addresses, all meet at the
// barrier, and then each gets those that it needs.
package pmi
