//go:build guest

// Package verbs tests ibv, rdmacm and rc_verbs on Linux's Soft-RoCE, against
// each other and against rdma-core's programs.
package verbs

import (
	"testing"

	"github.com/gouct/gouct/test/guest"
)

func TestSoftRoCE(t *testing.T) {
	guest.Machine{Setup: guest.SoftRoCE}.Run(t, func(t *testing.T) {
		t.Run("ABIMatchesKernelBTF", testABI)
	})
}
