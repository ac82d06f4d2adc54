package uverbs

import (
	"context"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/rdma/ibpath"
	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/ucs"
)

func TestBrokenDeviceDoesNotHideTheOthers(t *testing.T) {
	root := t.TempDir()
	write := func(path, text string) {
		path = filepath.Join(root, path)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		require.NoError(t, os.WriteFile(path, []byte(text+"\n"), 0o644))
	}
	for node, name := range map[string]string{"uverbs0": "card", "uverbs1": "garbled", "uverbs2": "nodeless", "uverbs3": "soft", "": "unloaded"} {
		write("sys/class/infiniband/"+name+"/node_guid", "0002:c903:0000:0001")
		write("sys/class/infiniband/"+name+"/device/uevent", "")
		if node != "" {
			write("sys/class/infiniband_verbs/"+node+"/ibdev", name)
			write("sys/class/infiniband_verbs/"+node+"/abi_version", "1")
			write("dev/infiniband/"+node, "")
		}
	}
	require.NoError(t, os.Symlink("../drivers/mlx5_core.sf", root+"/sys/class/infiniband/card/device/driver"))
	require.NoError(t, os.Remove(root+"/dev/infiniband/uverbs2"))
	write("sys/class/infiniband/garbled/node_guid", "?")
	write("sys/class/infiniband/soft/parent", "eth0")

	d, err := listIn(root)
	require.NoError(t, err)
	require.Len(t, d, 5)
	assert.Equal(t, Device{Name: "card", Driver: "mlx5", Node: root + "/dev/infiniband/uverbs0", ABI: 1, GUID: 0x0002c90300000001, sysfs: d[0].sysfs}, d[0])
	assert.ErrorContains(t, d[1].Err, "garbled: read node_guid")
	assert.ErrorIs(t, d[2].Err, fs.ErrNotExist)
	assert.ErrorContains(t, d[2].Err, "--device /dev/infiniband")
	assert.Equal(t, "rxe", d[3].Driver)
	assert.NoError(t, d[3].Err)
	assert.ErrorContains(t, d[4].Err, "modprobe ib_uverbs")

	d, err = listIn(t.TempDir())
	assert.NoError(t, err)
	assert.Empty(t, d)
}

func TestGIDOfAnotherNamespaceHasNoInterface(t *testing.T) {
	dev := netdev{"eth0", net.HardwareAddr{2, 0, 0, 1, 2, 3}, []netip.Prefix{netip.MustParsePrefix("10.0.0.1/24")}}
	for ip, want := range map[string]string{"10.0.0.1": "eth0", "fe80::ff:fe01:203": "eth0", "10.0.0.2": "", "fe80::1": ""} {
		assert.Equal(t, want, dev.nameIfOwner(netip.MustParseAddr(ip).As16()), ip)
	}
}

func TestRouteEncodingsKeepEveryField(t *testing.T) {
	r := ibpath.Route{Port: 1, DLID: 2, SL: 3, SrcPathBits: 4, StaticRate: 5, Global: true, DGID: ibpath.GID{6}, SGIDIndex: 7, HopLimit: 8, TrafficClass: 9, FlowLabel: 10}
	assert.Equal(t, r, RouteOfAH(new(AHAttr(&r))))
	assert.Equal(t, r, RouteOfQP(new(QPDest(&r))))
}

func TestPinFailureNamesLimitNeedAndRemedy(t *testing.T) {
	var old unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_MEMLOCK, &old))
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: 64 << 10, Max: old.Max}))
	defer func() { assert.NoError(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &old)) }()

	err := ExplainPin(unix.ENOMEM, 0, 1<<20)
	assert.ErrorIs(t, err, unix.ENOMEM)
	assert.ErrorContains(t, err, "limit is 64 KiB; raise it to at least 1024 KiB (ulimit -l")
	assert.Equal(t, unix.ENOMEM, ExplainPin(unix.ENOMEM, 0, 100), "within the limit")
	assert.Equal(t, unix.EFAULT, ExplainPin(unix.EFAULT, 0, 1<<20))
}

func TestEventFileSurvivesCancellationAndWakesOnClose(t *testing.T) {
	testenv.CheckLeaks(t)
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	require.NoError(t, err)
	f, err := NewEventFile(fd, "test")
	require.NoError(t, err)
	event, got := []byte{1, 2, 3, 4, 5, 6, 7, 8}, make([]byte, 8)

	ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	_, err = f.Read(ctx, got)
	require.ErrorIs(t, err, context.DeadlineExceeded)

	time.AfterFunc(time.Millisecond, func() { _, _ = unix.Write(fd, event) })
	_, err = f.Read(t.Context(), got)
	require.NoError(t, err)
	assert.Equal(t, event, got)

	time.AfterFunc(time.Millisecond, func() { _ = f.Close() })
	_, err = f.Read(t.Context(), got)
	assert.ErrorIs(t, err, ucs.ErrClosed)
}

func TestPortSettingsComeFromSysfs(t *testing.T) {
	d := Device{sysfs: t.TempDir()}
	_, isSet := d.trafficClass(1)
	assert.False(t, isSet)
	assert.Equal(t, -1, d.numaNode())

	for path, text := range map[string]string{
		"tc/1/traffic_class": "Global tclass=162", "tc/2/traffic_class": "", "device/numa_node": "3", "device/net/lo/dev_port": "1",
	} {
		path = filepath.Join(d.sysfs, path)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		require.NoError(t, os.WriteFile(path, []byte(text+"\n"), 0o644))
	}
	class, isSet := d.trafficClass(1)
	assert.True(t, isSet)
	assert.EqualValues(t, 162, class)
	_, isSet = d.trafficClass(2)
	assert.False(t, isSet)
	assert.Equal(t, 3, d.numaNode())
	assert.Empty(t, d.ipoibAddresses(1))
	assert.Contains(t, d.ipoibAddresses(2), netip.MustParsePrefix("127.0.0.1/8"))
}
