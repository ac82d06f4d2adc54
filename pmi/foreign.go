package pmi

import (
	"errors"
	"fmt"
	"strings"
)

const useAnother = ": use MPICH's mpiexec or srun --mpi=pmi2, or exchange addresses yourself with ucp.NewMesh"

// foreignLaunchers are those that offer no PMI, each with the variable in which it gives
// the job's size or, if it keeps that to itself, the rank.
var foreignLaunchers = []struct {
	size, rank string
	remedy     string
}{
	{size: "OMPI_COMM_WORLD_SIZE", remedy: "Open MPI's launcher speaks only PMIx" + useAnother},
	{size: "PMI_SIZE", remedy: "something between the launcher and this process dropped PMI_FD"},
	{size: "WORLD_SIZE", rank: "RANK", remedy: "torchrun and launchers like it offer no PMI" + useAnother},
	{size: "HOROVOD_SIZE", remedy: "horovodrun offers no PMI" + useAnother},
	{size: "MV2_COMM_WORLD_SIZE", remedy: "MVAPICH's mpirun_rsh has offered no PMI" + useAnother},
	{size: "JSM_NAMESPACE_SIZE", remedy: "jsrun speaks only PMIx" + useAnother},
	{size: "FLUX_JOB_SIZE", remedy: "run the Flux job with -o pmi=simple"},
	{size: "SLURM_STEP_NUM_TASKS", remedy: "run srun with --mpi=pmi2"},
	{rank: "PALS_RANKID", remedy: "Cray's launcher has offered no PMI socket" + useAnother},
	{rank: "ALPS_APP_PE", remedy: "aprun offers no PMI socket" + useAnother},
	{rank: "PMIX_RANK", remedy: "the launcher, such as prterun, speaks only PMIx" + useAnother},
}

// checkAlone keeps the ranks of such a launcher from each running as a job of one.
func checkAlone(env environment) error {
	for _, l := range foreignLaunchers {
		sign := l.size
		switch size, err := env.number(l.size); {
		case l.rank != "" && env(l.rank) == "", l.rank == "PMIX_RANK" && aloneUnderPMIx(env):
			continue
		case l.size == "":
			sign = l.rank // even rank 0 cannot tell that it is alone
		case err != nil || size <= 1:
			continue
		}
		return fmt.Errorf("%s is %s, but there is no PMI_FD or PMI_PORT: %s: %w", sign, strings.TrimSpace(env(sign)), l.remedy, errors.ErrUnsupported)
	}
	return nil
}

// aloneUnderPMIx reports whether the launcher that set PMIX_RANK also gives a size, which
// checkAlone has found to be 1. Slurm's counts only for Slurm's own PMIx, since prterun
// may be running inside a step.
func aloneUnderPMIx(env environment) bool {
	return env("OMPI_COMM_WORLD_SIZE") != "" || env("JSM_NAMESPACE_SIZE") != "" ||
		env("SLURM_STEP_NUM_TASKS") != "" && strings.HasPrefix(env("PMIX_NAMESPACE"), "slurm.")
}
