package ibpath

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucs"
)

func TestTrafficClassIsTheOptionsThenTheAdministratorsThenLossless(t *testing.T) {
	port := PortAttr{
		Num: 1, State: PortActive, Link: Ethernet, ActiveMTU: MTU1024, Pkeys: []uint16{0xffff}, GIDs: pairs("eth0", 0, "10.0.0.1"),
	}
	class := func(opts Options) uint8 {
		local, err := NewLocal(&port, 16, opts)
		require.NoError(t, err)
		path, err := local.PathTo(local.Address)
		require.NoError(t, err)
		return path.TrafficClass
	}
	require.EqualValues(t, 106, class(Options{}))
	require.Zero(t, class(Options{GID: "0"}), "RoCE v1")
	port.HasTrafficClass = true
	require.Zero(t, class(Options{}))
	port.TrafficClass = 162
	require.EqualValues(t, 162, class(Options{}))
	require.EqualValues(t, 2, class(Options{TrafficClass: 2}))
}

func TestRefreshFollowsAPartitionAndNoticesANewLID(t *testing.T) {
	port := PortAttr{
		Num: 1, State: PortActive, Link: InfiniBand, ActiveMTU: MTU4096, LID: 5, Pkeys: []uint16{0x8001}, GIDs: []GIDEntry{{GID: gid("fe80::1")}},
	}
	local, err := NewLocal(&port, 16, Options{})
	require.NoError(t, err)
	port.Pkeys = []uint16{0xffff, 0x8001}
	now, err := local.Refresh(&port)
	require.NoError(t, err)
	require.EqualValues(t, 1, now.PkeyIndex)
	require.Equal(t, local.Address, now.Address)

	port.LID = 6
	_, err = local.Refresh(&port)
	require.ErrorIs(t, err, ucs.ErrDeviceChanged)
	require.ErrorContains(t, err, "LID 6 in place of 5")
	port.Pkeys = port.Pkeys[:1]
	_, err = local.Refresh(&port)
	require.ErrorContains(t, err, "left partition 0x8001")
}
