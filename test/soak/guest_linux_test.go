//go:build guest

package soak

import (
	"fmt"
	"testing"
	"time"

	"github.com/gouct/gouct/test/guest"
)

// softRoCE has host 0 at one end of the guest's wire, and the others at the other.
func softRoCE(transport string) func(*testing.T) bed {
	return func(t *testing.T) bed {
		guest.Shell(t, "tc qdisc add dev v0 ingress; tc qdisc add dev v1 ingress")
		t.Cleanup(func() { guest.Shell(t, "tc qdisc del dev v0 ingress; tc qdisc del dev v1 ingress") })
		return bed{
			device: func(h int) device { return device{Transport: transport, Name: fmt.Sprint("rxe", min(h, 1)), Host: h} },
			cut: func(_ int, down bool) {
				change := map[bool]string{true: "add dev %s ingress pref 1 protocol ip u32 match u8 0 0 action drop\n", false: "del dev %s ingress pref 1\n"}[down]
				guest.Shell(t, "tc -batch - <<TC\nfilter "+fmt.Sprintf(change, "v0")+"filter "+fmt.Sprintf(change, "v1")+"TC")
			},
			cuttable: 1, processes: true, maxSlot: 64 << 10, maxPace: 2,
		}
	}
}

// onTheWire is for the layers that find their device by the peer's address. It has no cuts,
// since those would stall their TCP connections for longer than the soak waits.
func onTheWire(t *testing.T) bed {
	b := changing(softRoCE("rc_verbs"), func(d *device) {
		end := min(d.Host, 1)
		d.Address, d.Interface = fmt.Sprintf("10.0.0.%d:0", 1+end), fmt.Sprint("v", end)
	})(t)
	b.cut = nil
	return b
}

func TestSoftRoCE(t *testing.T) {
	guest.Machine{
		Setup:   fmt.Sprintf("%sexport %s=%v %s=%d", guest.SoftRoCE, lengthVariable, length, seedVariable, seed),
		Timeout: 10*length + 10*time.Minute,
	}.Run(t, func(t *testing.T) {
		throughUCT.run(t, "rc_verbs", softRoCE("rc_verbs"))
		throughUCT.run(t, "ud_verbs", softRoCE("ud_verbs"))
		throughUCP.run(t, "conn", softRoCE("rc_verbs"))
		if length >= roundLength { // even their shortest runs take half a minute here
			throughUCPNet.run(t, "ucpnet", onTheWire)
			throughUCX.run(t, "ucx", onTheWire)
		}
	})
}
