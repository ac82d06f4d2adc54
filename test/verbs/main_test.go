//go:build guest

// Package verbs tests ibv, rdmacm and rc_verbs on Linux's Soft-RoCE, against
// each other and against rdma-core's programs.
package verbs

import (
	"reflect"
	"runtime"
	"strings"
	"testing"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/test/guest"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/ucttest"
)

// peerTransports are those that a peer process of the conformance suite can open.
var peerTransports = map[string]uct.Transport{"rc_verbs": rcVerbs}

func TestMain(m *testing.M) {
	ucttest.ServePeer(func(arg string) (*uct.Domain, error) {
		transport, device, _ := strings.Cut(arg, " ")
		return peerTransports[transport].Open(device)
	})
	m.Run()
}

func TestSoftRoCE(t *testing.T) {
	guest.Machine{Setup: guest.SoftRoCE, Commands: []string{"./examples/pingpong", "./cmd/uct_perf", "./cmd/uct_info"}}.Run(t, func(t *testing.T) {
		t.Run("ABIMatchesKernelBTF", testABI)
		group(t, "ibv", anyDriverTests...)
		group(t, "rxe", rxeTests...)
		group(t, "rdmacm", cmTests...)
		group(t, "pingpong", pingpongTests...)
		group(t, "rping", rpingTests...)
		t.Run("rc_verbs", testRCVerbs)
		t.Run("ud_verbs", testUDVerbs)
		group(t, "memory", testDeviceMemoryThatTheCardRefusesIsStaged)
		group(t, "commands", commandTests...)
	})
}

// group runs tests under their functions' names, and checks each for leaks.
func group(t *testing.T, name string, tests ...func(*testing.T)) {
	t.Run(name, func(t *testing.T) {
		for _, test := range tests {
			_, name, _ := strings.Cut(runtime.FuncForPC(reflect.ValueOf(test).Pointer()).Name(), "verbs.test")
			t.Run(name, func(t *testing.T) {
				testenv.CheckLeaks(t)
				test(t)
			})
		}
	})
}
