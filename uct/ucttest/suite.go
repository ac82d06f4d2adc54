// Package ucttest is the conformance suite that every transport passes, and the
// rig that it runs on.
//
// The suite reads an interface's [uct.Attributes] and tests what they promise. A
// transport's test is one call:
//
//	ucttest.Run(t, ucttest.Subject{
//		Open: func(ucttest.Side) (*uct.Domain, error) { return self.Transport{}.Open("") },
//	})
//
// Each case drives a local [Node] and a [Peer]. The peer is in the same process,
// or with [Subject.Process] in a child that can also be stopped and killed.
//
// GOUCT_SOAK=n in the environment makes the repetitive cases n times longer.
package ucttest

import (
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/uct"
)

// A Side is one end of a connection under test.
type Side int

// The two sides.
const (
	Initiator Side = iota
	Target
)

// A Subject is a transport under test. Give it short retry timeouts: several
// cases wait for a peer that has gone to be noticed.
type Subject struct {
	// Open opens a new domain, which the suite closes. At most one of each side
	// is open at a time, with one interface and under 4 MiB of regions in all.
	Open func(Side) (*uct.Domain, error)
	// Process, if set, puts each target in a process of its own, where the
	// function given to ServePeer opens its domain.
	Process *Process
	// Slow cuts counts and sizes to suit an emulated machine, and the regions to
	// under 1 MiB.
	Slow bool
}

// patience is how long anything may take before a test fails.
const patience = 30 * time.Second

// rounds scales a number of repetitions.
func (s Subject) rounds(n int) int {
	if s.Slow {
		n = max(n/10, 1)
	}
	soak, _ := strconv.Atoi(os.Getenv("GOUCT_SOAK")) // unset means once
	return n * max(soak, 1)
}

var cases = []struct {
	name string
	run  func(*testing.T, Subject)
}{
	{"Attributes", testAttributes},
	{"ActiveMessages", testActiveMessages},
	{"MessageStreams", testMessageStreams},
	{"ManyToOne", testManyToOne},
	{"KeptMessages", testKeptMessages},
	{"BadPackers", testBadPackers},
	{"Put", testPut},
	{"Get", testGet},
	{"RegionEdges", testRegionEdges},
	{"ScatterGather", testScatterGather},
	{"Atomics", testAtomics},
	{"ContendedAtomics", testContendedAtomics},
	{"Batches", testBatches},
	{"Fence", testFence},
	{"Flush", testFlush},
	{"CloseAfterFlushLosesNothing", testCloseAfterFlush},
	{"Cancel", testCancel},
	{"AwaitHandsBuffersBack", testAwait},
	{"BackPressure", testBackPressure},
	{"PendingOrder", testPendingOrder},
	{"PendingFairness", testPendingFairness},
	{"PendingPurge", testPendingPurge},
	{"Connecting", testConnecting},
	{"CloseFromCallbacks", testCloseFromCallbacks},
	{"CountersAndTracer", testCountersAndTracer},
	{"NoAllocations", testNoAllocations},
	{"NothingLentIsKept", testNothingLentIsKept},
	{"BadInputPostsNothing", testBadInput},
	{"UseAfterClose", testUseAfterClose},
	{"DamagedAddressesAndKeys", testDamagedEnvelopes},
	{"TargetRefusesForgedKeys", testForgedKeys},
	{"KeysAreSecretAndStayDead", testKeysAreSecretAndStayDead},
	{"ClosedEndpointEndsAccess", testClosedEndpointEndsAccess},
	{"TruncatedFilesFailTheirOperations", testTruncatedFiles},
	{"ReadOnlyMappingIsNotRegisteredAsWritable", testReadOnlyMapping},
	{"RestartedPeer", testRestartedPeer},
	{"PeerFailure", testPeerFailure},
	{"QuietPeerStaysAlive", testQuietPeer},
	{"StoppedPeer", testStoppedPeer},
	{"NoLostWakeUps", testNoLostWakeUps},
	{"IdleWorkerSleeps", testIdleWorker},
}

// Run runs the suite, each case as a subtest that must also leak nothing. It
// cannot run in parallel with other tests.
func Run(t *testing.T, s Subject) {
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			testenv.CheckLeaks(t)
			c.run(t, s)
		})
	}
}
