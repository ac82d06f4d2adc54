package mlx5sim

import (
	"cmp"
	"maps"
	"slices"
	"syscall"
	"time"

	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
)

// Faults makes an adapter as slow or unlucky as a real one may be. The zero
// value is none.
type Faults struct {
	// Delay puts off each placement of a write, response to a read or atomic,
	// and CQE by a random number of steps, up to this many.
	Delay int
	// HoldWrites acknowledges writes into this adapter's memory without placing
	// them, until something on the same queue pair forces them out: a read of at
	// least one byte, an atomic, a message that takes a receive entry, or its
	// end. Holding 64 MiB for one queue pair, or freeing any key, does so too.
	HoldWrites bool
	// HoldResponses withholds the responses to this adapter's reads and atomics,
	// and with them every later completion of the same send queue. Later
	// requests without a fence go ahead, and a held read sees what they did.
	HoldResponses bool
	// Stall fetches send entries but starts none.
	Stall bool
	// RNR answers every message that needs a receive entry with "receiver not
	// ready".
	RNR bool
	// Unreachable cuts the ports off with no event: reliable requests from and to it run out
	// of retries, and others are lost.
	Unreachable bool
	// ResolveDelay is how long it takes, in real time, to resolve a RoCE address for
	// the first time, or to fail to. Linux gives up after a second.
	ResolveDelay time.Duration
	// DatagramLoss is the share, from 0 to 1, of this adapter's datagrams that
	// are lost.
	DatagramLoss float64
	// FlushReceives has a queue pair that fails flush one entry of its shared
	// receive queue, as a card does when a message was arriving.
	FlushReceives bool
	// RetireOnly completes send entries without checking or executing them, so
	// that a benchmark times software alone.
	RetireOnly bool
}

// SetFaults replaces the adapter's faults. What the old ones held goes on at the
// next step.
func (a *Adapter) SetFaults(faults Faults) {
	a.fabric.lock()
	defer a.fabric.unlock()
	a.faults = faults
	a.fabric.nudge()
}

// due picks the pass in which something that may be delayed happens.
func (a *Adapter) due() uint64 {
	if a.faults.Delay <= 0 {
		return 0
	}
	return a.fabric.pass + a.fabric.random.Uint64N(uint64(a.faults.Delay)+1)
}

// Failure describes one call that an adapter is to refuse.
type Failure struct {
	// Call is a firmware command as Linux names it, such as "INIT2RTR_QP", or one
	// of the driver methods that need none: "EQN", "OpenEvents", "Subscribe",
	// "Port" and "ResolveMAC". The other methods issue ALLOC_PD, ALLOC_UAR,
	// CREATE_UMEM, CREATE_MKEY and ALLOC_MEMIC. Empty means any call but those
	// that destroy something.
	Call string
	// After is how many such calls succeed first.
	After int
	// Errno is the kernel's refusal. If it is 0, or over PCI, the firmware refuses
	// instead, with Syndrome and Status, which is "bad parameter" if 0.
	Errno    syscall.Errno
	Status   uint8
	Syndrome uint32
}

// Fail arranges a failure, in place of any that has not yet happened. The
// function that it returns calls it off, and reports whether it had happened.
// A misspelt call could never fail, and so counts as a violation.
func (a *Adapter) Fail(failure Failure) (happened func() bool) {
	a.fabric.lock()
	defer a.fabric.unlock()
	if failure.Call != "" && !isCall(failure.Call) {
		a.violate("Fail was given the call %q, which the model does not have", failure.Call)
	}
	a.failure = &failure
	return func() bool {
		a.fabric.lock()
		defer a.fabric.unlock()
		if a.failure == &failure {
			a.failure = nil
		}
		return failure.After < 0
	}
}

// driverSteps are the driver's methods that can fail without a command.
var driverSteps = []string{"EQN", "OpenEvents", "Subscribe", "Port", "ResolveMAC"}

func isCall(name string) bool {
	return slices.Contains(driverSteps, name) || slices.Contains(slices.Collect(maps.Values(mlx5ifc.OpNames)), name)
}

// injectedFailure returns the refusal that [Adapter.Fail] arranged for a call.
func (a *Adapter) injectedFailure(call string, destroys bool) *refusal {
	f := a.failure
	if f == nil || f.Call != call && (f.Call != "" || destroys) {
		return nil
	}
	f.After--
	if f.After >= 0 {
		return nil
	}
	a.failure = nil
	return &refusal{
		call: call, reason: "injected failure",
		errno: f.Errno, status: cmp.Or(f.Status, mlx5ifc.StatusBadParamErr), syndrome: f.Syndrome,
	}
}
