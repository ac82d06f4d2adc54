//go:build guest

package verbs

import (
	"context"
	"errors"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ibv"
	"github.com/gouct/gouct/ibv/rdmacm"
	"github.com/gouct/gouct/test/guest"
	"github.com/gouct/gouct/ucs"
)

var cmTests = []func(*testing.T){
	testConnectCarriesPrivateDataAndDisconnects,
	testConnectAcrossMTUsUsesTheSmaller,
	testDevicesThatShareAGUIDAreToldApart,
	testRefusals,
	testContextsEndWaits,
	testKilledClientEndsConnection,
	testConnectionManagerWorksAfterSetuid,
}

// cmNode is a node on a connection's device.
type cmNode struct {
	*node
	conn *rdmacm.Conn
}

func equip(t *testing.T, conn *rdmacm.Conn) cmNode {
	n := openNode(t, conn.Device(), ibv.PortOptions{})
	t.Cleanup(func() { assert.NoError(t, conn.Close()) })
	n.qp = must(conn.CreateQP(n.pd, ibv.QPConfig{SendCQ: n.cq}))(t)
	return cmNode{n, conn}
}

func resolve(t *testing.T, address string, opts rdmacm.Options) cmNode {
	return equip(t, must(rdmacm.Resolve(deadline(t), address, opts))(t))
}

func listen(t *testing.T, address string) *rdmacm.Listener {
	l := must(rdmacm.Listen(t.Context(), address))(t)
	t.Cleanup(func() { assert.NoError(t, l.Close()) })
	return l
}

// connectLater starts Connect, and returns a function that waits for it.
func (n cmNode) connectLater(data []byte) func() ([]byte, error) {
	var answer []byte
	ctx, done := deadline(n.t), make(chan error, 1)
	go func() {
		var err error
		answer, err = n.conn.Connect(ctx, data)
		done <- err
	}()
	return func() ([]byte, error) { err := <-done; return answer, err }
}

func from(ip string) rdmacm.Options { return rdmacm.Options{Source: netip.MustParseAddr(ip)} }

func awaitDone(t *testing.T, conn *rdmacm.Conn) {
	select {
	case <-conn.Done():
	case <-deadline(t).Done():
		t.Fatal("the connection has not ended")
	}
}

func testConnectCarriesPrivateDataAndDisconnects(t *testing.T) {
	l := listen(t, ":0")
	for _, ip := range []string{"10.0.0.1", "fd00::1"} {
		opts := from(ip)
		opts.TrafficClass, opts.AckTimeout = 104, time.Second
		client := resolve(t, netip.AddrPortFrom(opts.Source, l.Addr().Port()).String(), opts)
		_, err := client.conn.Connect(t.Context(), make([]byte, rdmacm.MaxConnectData+1))
		require.ErrorIs(t, err, ucs.ErrInvalid)

		request, answer := pattern(rdmacm.MaxConnectData, 1), pattern(rdmacm.MaxAcceptData, 2)
		connected := client.connectLater(request)
		server := equip(t, must(l.Next(deadline(t)))(t))
		assert.Equal(t, request, server.conn.RequestData())
		require.NoError(t, server.conn.Accept(deadline(t), answer))
		assert.Equal(t, answer, must(connected())(t))
		assert.Equal(t, client.conn.LocalAddr(), server.conn.RemoteAddr())
		path := must(client.qp.Query())(t).Path
		assert.Equal(t, []uint8{104, 18, 128}, []uint8{path.TrafficClass, uint8(path.AckTimeout), path.ReadDepth})
		checkWriteAndRead(client.node, server.node, 10000)
		checkWriteAndRead(server.node, client.node, 10000)

		server.postRecv(5, server.alloc(1))
		require.NoError(t, client.conn.Disconnect(deadline(t)))
		awaitDone(t, server.conn)
		assert.Equal(t, ibv.StatusFlushed, server.next().Status)
		assert.NoError(t, server.conn.Disconnect(deadline(t)), "both ends may disconnect")
	}
}

func testConnectAcrossMTUsUsesTheSmaller(t *testing.T) {
	for _, ips := range [][2]string{{"10.0.0.1", "10.0.0.2"}, {"10.0.0.2", "10.0.0.1"}} {
		l := listen(t, ips[1]+":0")
		client := resolve(t, l.Addr().String(), from(ips[0]))
		connected := client.connectLater(nil)
		server := equip(t, must(l.Next(deadline(t)))(t))
		require.NoError(t, server.conn.Accept(deadline(t), nil))
		must(connected())(t)
		require.NotEqual(t, client.conn.Device(), server.conn.Device())
		assert.Equal(t, client.conn.LocalAddr(), server.conn.RemoteAddr())
		assert.Equal(t, ibv.MTU1024, must(client.qp.Query())(t).Path.MTU)
		checkWriteAndRead(client.node, server.node, 1, 1025, 100000)
	}
}

func testDevicesThatShareAGUIDAreToldApart(t *testing.T) {
	t.Cleanup(func() { guest.Shell(t, "rdma link del twin; ip link del d0") })
	guest.Shell(t, `ip link add d0 up address $(cat /sys/class/net/v0/address) type veth peer name d1; ip link set d1 up
		ip address add 10.7.0.1/24 dev d0; rdma link add twin type rxe netdev d0`)
	all := must(ibv.Devices())(t)
	require.Equal(t, all[0].GUID, all[2].GUID)
	for address, want := range map[string]string{"10.0.0.1:1": "rxe0", "10.7.0.1:1": "twin"} {
		conn := must(rdmacm.Resolve(deadline(t), address, rdmacm.Options{}))(t)
		assert.Equal(t, want, conn.Device())
		assert.NoError(t, conn.Close())
	}
}

func testRefusals(t *testing.T) {
	l := listen(t, "10.0.0.1:0")
	reason := pattern(rdmacm.MaxRejectData, 1)
	connected := resolve(t, l.Addr().String(), rdmacm.Options{}).connectLater(nil)
	require.NoError(t, must(l.Next(deadline(t)))(t).Reject(reason))
	_, err := connected()
	reject, _ := errors.AsType[*rdmacm.RejectError](err)
	assert.Equal(t, &rdmacm.RejectError{Reason: rdmacm.ReasonApplication, PrivateData: reason}, reject)

	_, err = rdmacm.Listen(t.Context(), l.Addr().String())
	assert.ErrorIs(t, err, syscall.EADDRINUSE)
	require.NoError(t, l.Close())
	_, err = resolve(t, l.Addr().String(), rdmacm.Options{}).connectLater(nil)()
	assert.ErrorIs(t, err, syscall.ECONNREFUSED)
	assert.ErrorContains(t, err, "nothing listens")

	for address, want := range map[string]error{"10.0.0.1": ucs.ErrInvalid, ":1": ucs.ErrInvalid, "10.0.0.1:x": ucs.ErrInvalid, "10.99.0.1:1": ucs.ErrUnreachable} {
		_, err = rdmacm.Resolve(deadline(t), address, rdmacm.Options{})
		assert.ErrorIs(t, err, want, address)
	}
}

func testContextsEndWaits(t *testing.T) {
	soon := func() context.Context {
		ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		t.Cleanup(cancel)
		return ctx
	}
	l := listen(t, "10.0.0.1:0")
	_, err := l.Next(soon())
	assert.ErrorIs(t, err, context.DeadlineExceeded)
	_, err = rdmacm.Resolve(soon(), "10.0.0.77:1", rdmacm.Options{})
	assert.ErrorIs(t, err, context.DeadlineExceeded)
	abandoned := resolve(t, l.Addr().String(), rdmacm.Options{})
	_, err = abandoned.conn.Connect(soon(), nil)
	assert.ErrorIs(t, err, context.DeadlineExceeded)
	awaitDone(t, abandoned.conn)

	require.NoError(t, l.Close())
	l = listen(t, "10.0.0.1:0")
	time.AfterFunc(10*time.Millisecond, func() { assert.NoError(t, l.Close()) })
	_, err = l.Next(deadline(t))
	assert.ErrorIs(t, err, ucs.ErrClosed)
}

func testKilledClientEndsConnection(t *testing.T) {
	peer, link := guest.Spawn(t, func(t *testing.T, link *guest.Link) {
		must(resolve(t, string(link.Receive()), rdmacm.Options{}).connectLater(nil)())(t)
		link.Receive()
	})
	l := listen(t, "10.0.0.1:0")
	link.Send([]byte(l.Addr().String()))
	server := equip(t, must(l.Next(deadline(t)))(t))
	server.postRecv(1, server.alloc(1))
	require.NoError(t, server.conn.Accept(deadline(t), nil))
	require.NoError(t, peer.Process.Kill())
	assert.Equal(t, ibv.StatusFlushed, server.next().Status)
	awaitDone(t, server.conn)
}
