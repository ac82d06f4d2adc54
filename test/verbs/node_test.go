//go:build guest

package verbs

import (
	"context"
	"math/rand/v2"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ibv"
)

const (
	allAccess = ibv.RemoteRead | ibv.RemoteWrite | ibv.RemoteAtomic
	patience  = 30 * time.Second
)

// devices are the two ends of the tests that suit any driver. They may be the
// same.
var devices = [2]string{"rxe0", "rxe1"}

// must is for steps that a test does not set out to check: must(f())(t).
func must[T any](v T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		require.NoError(t, err)
		return v
	}
}

func deadline(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return ctx
}

func pattern(n int, seed byte) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(b)
	return b
}

// awaitOutput waits until a command prints some text, such as a listener's port.
func awaitOutput(t *testing.T, text, name string, args ...string) {
	t.Helper()
	for ctx := deadline(t); ; time.Sleep(10 * time.Millisecond) {
		if out := must(exec.CommandContext(ctx, name, args...).Output())(t); strings.Contains(string(out), text) {
			return
		}
	}
}

// node is an open device with one of everything.
type node struct {
	t    *testing.T
	dev  *ibv.Context
	port *ibv.Port
	pd   *ibv.PD
	cq   *ibv.CQ
	qp   *ibv.QP
}

func openNode(t *testing.T, device string, opts ibv.PortOptions) *node {
	n := &node{t: t, dev: must(ibv.Open(device))(t)}
	t.Cleanup(func() { assert.NoError(t, n.dev.Close()) })
	n.port = must(n.dev.Port(0, opts))(t)
	n.pd = must(n.dev.AllocPD())(t)
	n.cq = must(n.dev.CreateCQ(ibv.CQConfig{Entries: 1024}))(t)
	return n
}

func (n *node) createQP(cfg ibv.QPConfig) *ibv.QP {
	cfg.Port, cfg.SendCQ = n.port, n.cq
	n.qp = must(n.pd.CreateQP(cfg))(n.t)
	return n.qp
}

// pair returns two nodes with connected queue pairs.
func pair(t *testing.T, cfg ibv.QPConfig, opts ibv.PortOptions) (a, b *node) {
	a, b = openNode(t, devices[0], opts), openNode(t, devices[1], opts)
	a.createQP(cfg)
	b.createQP(cfg)
	if cfg.Type != ibv.UD {
		connect(t, a.qp, b.qp)
	}
	return a, b
}

func connect(t *testing.T, a, b *ibv.QP) {
	require.NoError(t, a.Connect(must(ibv.ParseQPAddress(b.Address().Bytes()))(t)))
	require.NoError(t, b.Connect(a.Address()))
}

func (n *node) destOf(peer *node) ibv.Dest {
	path := must(n.port.PathTo(peer.port.Address))(n.t)
	return ibv.Dest{AH: must(n.pd.CreateAH(path))(n.t), QPN: peer.qp.Num()}
}

// buffer is registered memory.
type buffer struct {
	*ibv.MR
	b []byte
}

func (n *node) register(b []byte) buffer { return buffer{must(n.pd.Register(b, allAccess))(n.t), b} }
func (n *node) alloc(size int) buffer    { return n.register(make([]byte, size)) }
func (b buffer) sgl() []ibv.SGE          { return []ibv.SGE{b.SGE(b.b)} }

func (n *node) postRecv(id uint64, b buffer) {
	n.t.Helper()
	must(n.qp.PostRecv(ibv.RecvWR{ID: id, SGL: b.sgl()}))(n.t)
}

func (n *node) next() ibv.WC {
	n.t.Helper()
	var wc [1]ibv.WC
	must(n.cq.Wait(deadline(n.t), wc[:]))(n.t)
	return wc[0]
}

func (n *node) success() ibv.WC {
	n.t.Helper()
	wc := n.next()
	require.NoError(n.t, wc.Err())
	return wc
}

// try posts one request and returns its completion.
func (n *node) try(wr ibv.SendWR) ibv.WC {
	n.t.Helper()
	wr.Flags |= ibv.Signaled
	must(n.qp.PostSend(wr))(n.t)
	return n.next()
}

func (n *node) do(wr ibv.SendWR) ibv.WC {
	n.t.Helper()
	wc := n.try(wr)
	require.NoError(n.t, wc.Err())
	return wc
}

func (n *node) awaitEvent(typ ibv.EventType) ibv.Event {
	n.t.Helper()
	for ctx := deadline(n.t); ; {
		select {
		case e := <-n.dev.Events():
			if e.Type == typ {
				return e
			}
		case <-ctx.Done():
			n.t.Fatalf("no event %q", typ)
		}
	}
}
