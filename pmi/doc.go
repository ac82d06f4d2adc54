// Package pmi is a client of the process management interface (PMI), through which a
// launcher such as mpiexec tells each process of a parallel job its number (its rank) and
// the job's size. The launcher also provides a key-value store and a barrier. The package
// speaks PMI-1 to MPICH's mpiexec, and PMI-2 to Slurm's srun --mpi=pmi2. Without a
// launcher, the process is a job with one rank.
//
// The store is meant for start-up: each rank puts its addresses, all ranks call Barrier,
// and then each gets the addresses that it needs. Programs that use package ucp should
// call ucp.Join, which does all this.
package pmi
