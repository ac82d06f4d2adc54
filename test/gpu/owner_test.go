//go:build linux

package gpu

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/catalog"
	"github.com/gouct/gouct/uct/mlx5"
)

// An owner has the memory that a test reaches. It does as it is ordered.
type owner struct {
	listener *ucp.Listener
	conn     *ucp.Conn
	areas    []*area
}

type order struct {
	Do        string
	Transport string
	Kind      kind
	Area      int
	Stretches []stretch
}

type report struct {
	Err        string
	Address    string
	Area       int
	Descriptor []byte
	Stagings   int64
	Served     uint64
	Used       int
}

func configFor(transport string) (ucp.Config, error) {
	t, err := catalog.Find(transport)
	device := map[string]string{"tcp": "lo", "rc_mlx5": mlx5.SimDevice}[transport]
	return ucp.Config{Transports: []uct.Transport{t}, Devices: map[string]string{transport: device}, CancelTimeout: 100 * time.Millisecond}, err
}

func (o *owner) obey(ask order) (r report) {
	if err := o.carryOut(ask, &r); err != nil {
		r.Err = err.Error()
	}
	return r
}

func (o *owner) carryOut(ask order, r *report) (err error) {
	switch ask.Do {
	case "listen":
		config, err := configFor(ask.Transport)
		if err == nil {
			o.listener, err = config.Listen("127.0.0.1:0")
		}
		if err == nil {
			r.Address = o.listener.Addr().String()
		}
		return err
	case "accept":
		o.conn, err = o.listener.AcceptConn(context.Background())
		return errors.Join(err, o.listener.Close())
	case "make":
		a, err := newArea(ask.Kind, ask.Stretches[0].Len, ask.Stretches[0].Seed)
		if err == nil {
			r.Area, o.areas = len(o.areas), append(o.areas, a)
			r.Descriptor, err = a.Descriptor()
		}
		return err
	case "check":
		return o.areas[ask.Area].check(ask.Stretches...)
	case "close":
		return o.areas[ask.Area].close()
	case "count":
		c := o.conn.Counters()
		r.Stagings, r.Served, r.Used = stagings.Load(), c.ServedGets.Bytes+c.ServedPuts.Bytes, usedMemory()
	}
	return nil
}

func ownerProgram(t *testing.T) testenv.Program {
	return testenv.NewProgram(t, func(link *testenv.Link) {
		var o owner
		for ask := new(order); link.Next(ask); ask = new(order) {
			link.Send(o.obey(*ask))
		}
	})
}

// A rig is a connection to an owner.
type rig struct {
	*testing.T
	ctx  context.Context
	conn *ucp.Conn
	peer *testenv.Peer // nil if the owner is in this process
	obey func(order) report
}

// newRig starts an owner, in this process on the model, which reaches no other.
func newRig(t *testing.T, program testenv.Program, transport string) *rig {
	r := &rig{T: t}
	if transport == "rc_mlx5" {
		o := new(owner)
		r.obey = o.obey
		t.Cleanup(func() { _ = o.conn.Close() })
	} else {
		r.peer = program.Start()
		r.obey = func(ask order) report {
			r.peer.Send(ask)
			return testenv.Receive[report](r.peer.Link)
		}
	}
	r.connect(transport)
	return r
}

func (r *rig) connect(transport string) {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	r.Cleanup(cancel)
	config, err := configFor(transport)
	require.NoError(r, err)
	conn, err := (&ucp.Dialer{Config: config}).Dial(ctx, r.ask(order{Do: "listen", Transport: transport}).Address)
	require.NoError(r, err)
	r.Cleanup(func() { _ = conn.Close() })
	r.ask(order{Do: "accept"})
	r.ctx, r.conn = ctx, conn
}

func (r *rig) ask(o order) report {
	r.Helper()
	reply := r.obey(o)
	require.Empty(r, reply.Err, "the owner's %s", o.Do)
	return reply
}

// A remoteArea is an area of the owner's.
type remoteArea struct {
	*ucp.Remote
	rig   *rig
	index int
}

func (r *rig) remote(k kind, size int, seed uint64) remoteArea {
	r.Helper()
	made := r.ask(order{Do: "make", Kind: k, Stretches: []stretch{{Len: size, Seed: seed}}})
	remote, err := r.conn.Open(r.ctx, made.Descriptor)
	require.NoError(r, err)
	require.Equal(r, size, remote.Len())
	return remoteArea{remote, r, made.Area}
}

func (a remoteArea) check(stretches ...stretch) {
	a.rig.Helper()
	a.rig.ask(order{Do: "check", Area: a.index, Stretches: stretches})
}

func (a remoteArea) evict() { a.rig.ask(order{Do: "close", Area: a.index}) }

func (r *rig) local(k kind, size int, seed uint64) *area {
	r.Helper()
	a, err := newArea(k, size, seed)
	require.NoError(r, err)
	r.Cleanup(func() { require.NoError(r, a.close()) })
	return a
}

func (a *area) span(local, remote, n int) ucp.Span {
	return ucp.Span{Memory: a.Memory, MemoryOffset: int64(local), Offset: int64(remote), Len: n}
}

// onEach runs a test with an owner on each transport.
func onEach(t *testing.T, transports []string, test func(*rig)) {
	program := ownerProgram(t)
	for _, transport := range transports {
		t.Run(transport, func(t *testing.T) { test(newRig(t, program, transport)) })
	}
}

func (r *rig) run(name string, test func(*rig)) {
	r.Run(name, func(t *testing.T) {
		sub := *r
		sub.T = t
		test(&sub)
	})
}
