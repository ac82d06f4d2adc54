//go:build linux

// Package launchtest runs a program as a parallel job under a real launcher:
// MPICH's mpiexec, or srun on a Slurm of one node. Each job has namespaces of
// its own, so it reaches no network and leaves no process behind.
package launchtest

import (
	"context"
	_ "embed"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/gouct/gouct/internal/testenv"
)

var (
	//go:embed mpiexec.sh
	mpiexecScript string
	//go:embed srun.sh
	srunScript string
)

// A Job is a program and how to spread it.
type Job struct {
	Ranks   int
	Command []string
	// Env is added to the ranks' environment.
	Env []string
	// Flags go to the launcher.
	Flags []string
	// Hosts, if set, deals the ranks of Mpiexec out over that many network
	// namespaces on a bridge.
	Hosts int
	// LinkLocal gives those hosts nothing but IPv6 link-local addresses.
	LinkLocal bool
}

// Mpiexec runs the job, and returns all that it printed.
func (j Job) Mpiexec(tb testing.TB) (string, error) {
	tb.Helper()
	testenv.NeedProgram(tb, "mpiexec.hydra")
	return j.run(tb, "link_local="+strconv.FormatBool(j.LinkLocal)+"\n"+mpiexecScript)
}

// Srun is Mpiexec under Slurm, which needs root. Flags choose the kind of PMI.
func (j Job) Srun(tb testing.TB) (string, error) {
	tb.Helper()
	testenv.NeedRoot(tb)
	for _, program := range []string{"srun", "slurmctld", "slurmd", "munged"} {
		testenv.NeedProgram(tb, program)
	}
	return j.run(tb, srunScript)
}

func (j Job) run(tb testing.TB, script string) (string, error) {
	tb.Helper()
	testenv.NeedProgram(tb, "ip")
	unshare := testenv.NeedProgram(tb, "unshare")
	isolate := []string{"--net", "--uts", "--mount", "--pid", "--mount-proc", "--kill-child"}
	if os.Geteuid() != 0 {
		isolate = append(isolate, "--map-root-user")
	}
	if out, err := exec.Command(unshare, append(isolate, "true")...).CombinedOutput(); err != nil {
		testenv.Missing(tb, "namespaces: %s", out)
	}
	ctx, cancel := context.WithTimeout(tb.Context(), 40*time.Second)
	defer cancel()
	const prelude = "set -eu; ip link set lo up; hostname localhost; mount -t tmpfs none /run\n"
	shell := []string{"bash", "-c", prelude + script, "job", strconv.Itoa(j.Ranks), strconv.Itoa(j.Hosts), strconv.Itoa(len(j.Flags))}
	cmd := exec.CommandContext(ctx, unshare, slices.Concat(isolate, shell, j.Flags, j.Command)...)
	cmd.Env = append(os.Environ(), j.Env...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	out, err := cmd.CombinedOutput()
	if ctx.Err() != nil {
		tb.Fatalf("the job hangs:\n%s", out)
	}
	return string(out), err
}
