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
)

func TestSoftRoCE(t *testing.T) {
	guest.Machine{Setup: guest.SoftRoCE, Commands: []string{"./examples/pingpong"}}.Run(t, func(t *testing.T) {
		t.Run("ABIMatchesKernelBTF", testABI)
		group(t, "ibv", ibvTests...)
		group(t, "rdmacm", cmTests...)
		group(t, "interop", interopTests...)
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
