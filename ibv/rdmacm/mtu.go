package rdmacm

import (
	"bytes"
	"errors"
	"fmt"

	"github.com/gouct/gouct/ibv"
)

// On RoCE the connecting side names its own port's MTU, and Linux does not check
// that against the listener's. Short messages would work and long ones time out.
// So a listener refuses such a request with this text, which a person can read
// and on which Connect tries again.

func mtuRefusal(mtu ibv.MTU) []byte {
	return fmt.Appendf(nil, "the path MTU is too large for this port: use %v", mtu)
}

// offeredMTU returns the MTU in a listener's refusal, or 0 for any other error.
func offeredMTU(err error) ibv.MTU {
	reject, ok := errors.AsType[*RejectError](err)
	for mtu := ibv.MTU256; ok && mtu < ibv.MTU4096; mtu++ {
		if bytes.Equal(bytes.TrimRight(reject.PrivateData, "\x00"), mtuRefusal(mtu)) {
			return mtu
		}
	}
	return 0
}
