package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"net"
	"time"

	"github.com/gouct/gouct/internal/cpu/cycles"
	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/uct"
)

// transferSide is one side of a test of package ucp's transfers: of scattered blocks, or of
// GPU memory. An iteration is one transfer. The server only has to exist.
type transferSide struct {
	ctx      context.Context
	fail     context.CancelCauseFunc
	watchdog *time.Timer
	params   *Params
	role     role
	config   ucp.Config
	onModel  bool

	listener *ucp.Listener
	conns    []*ucp.Conn // the first is the client's
	// local is the client's memory, and target the server's. Loopback has both.
	local, target *blockArea
	transfers     []*ucp.Transfer

	round uint64
	err   error // of prepare
}

func openTransfers(ctx context.Context, transport uct.Transport, p *Params, r role) (side, error) {
	if p.Test.Scattered() {
		p.Blocks = p.BlockCount()
	}
	s := &transferSide{params: p, role: r}
	s.ctx, s.fail = context.WithCancelCause(ctx)
	s.watchdog = time.AfterFunc(p.Timeout, func() {
		s.fail(fmt.Errorf("a transfer has not ended in %v (--timeout): the peer is stopped, slow or cut off", p.Timeout))
	})
	s.watchdog.Stop()
	s.config = ucp.Config{Transports: []uct.Transport{transport}, NoSpin: p.Sleep}
	if p.Device != "" {
		s.config.Devices = map[string]string{transport.Name(): p.Device}
	}
	devices, _ := transport.Devices() // connecting says what is wrong
	for _, d := range devices {
		s.onModel = s.onModel || d.Model && d.Name == p.Device
	}
	if err := s.open(); err != nil {
		return nil, errors.Join(err, s.close())
	}
	return s, nil
}

func (s *transferSide) open() (err error) {
	p := s.params
	if s.role != server {
		s.local, err = newBlockArea(p, p.Memory[0], client)
	}
	if s.role == client || err != nil {
		return err
	}
	s.target, err = newBlockArea(p, p.Memory[1], server)
	if err != nil {
		return err
	}
	s.listener, err = s.config.Listen(net.JoinHostPort(cmp.Or(p.host, "127.0.0.1"), "0"))
	return err
}

func (s *transferSide) address() []byte {
	if s.listener == nil {
		return []byte("a dialer")
	}
	return []byte(s.listener.Addr().String())
}

func (s *transferSide) connect(peer []byte) ([]byte, error) {
	if s.role != server {
		conn, err := (&ucp.Dialer{Config: s.config}).Dial(s.ctx, string(peer))
		if err != nil {
			return nil, err
		}
		s.conns = append(s.conns, conn)
		s.params.Device = cmp.Or(s.params.Device, conn.Path().Device.Name)
	}
	if s.role == client {
		return nil, nil
	}
	return s.target.memory.Descriptor()
}

func (s *transferSide) aim(descriptor []byte) error {
	if s.role != client {
		conn, err := s.listener.AcceptConn(s.ctx)
		if err != nil {
			return err
		}
		s.conns = append(s.conns, conn)
	}
	if s.role == server {
		return nil
	}
	remote, err := s.conns[0].Open(s.ctx, descriptor)
	if err != nil {
		return err
	}
	config := ucp.TransferConfig{Remote: remote, Direction: ucp.Get}
	if s.params.Test.op == opPut {
		config.Direction = ucp.Put
	}
	theirs := places(s.params, server)
	for i, place := range s.local.places {
		config.Spans = append(config.Spans, ucp.Span{Memory: s.local.memory, MemoryOffset: int64(place), Len: s.params.Size(), Offset: int64(theirs[i])})
	}
	for range s.params.Window() {
		transfer, err := s.conns[0].NewTransfer(config)
		if err != nil {
			return err
		}
		s.transfers = append(s.transfers, transfer)
	}
	return nil
}

func (s *transferSide) model() bool { return s.onModel }

func (s *transferSide) longestRound() uint64 {
	if s.params.Verify {
		return 1
	}
	return math.MaxInt64
}

func (s *transferSide) prepare(uint64) {
	s.round++
	if s.params.Verify {
		s.err = errors.Join(s.local.preset(s.round), s.target.preset(s.round))
	}
}

func (s *transferSide) run(m *meter, n uint64) error {
	if s.role == server || s.err != nil {
		return s.err
	}
	window := uint64(len(s.transfers))
	m.start()
	defer m.lap()
	for started, ended := uint64(0), uint64(0); ended < n; ended++ {
		for ; started < min(n, ended+window); started++ {
			if err := s.transfers[started%window].Start(); err != nil {
				return err
			}
		}
		if err := s.wait(s.transfers[ended%window]); err != nil {
			return err
		}
		if m.tick(cycles.Now()) {
			if err := m.checkpoint(); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *transferSide) wait(t *ucp.Transfer) error {
	s.watchdog.Reset(s.params.Timeout)
	defer s.watchdog.Stop()
	if err := t.Wait(s.ctx); err != nil {
		return cmp.Or(context.Cause(s.ctx), err)
	}
	return nil
}

func (s *transferSide) check(uint64) error {
	if !s.params.Verify {
		return nil
	}
	gets := s.params.Test.op == opGet
	return errors.Join(s.local.check(s.round, gets), s.target.check(s.round, !gets))
}

func (s *transferSide) await(context.Context) {}

func (s *transferSide) close() (err error) {
	s.fail(nil)
	for _, conn := range s.conns {
		_ = conn.Close() // every transfer has been waited for, or the test has failed
	}
	for _, t := range s.transfers {
		_ = t.Wait(context.Background()) // so that its Memory can be closed
	}
	if s.listener != nil {
		err = s.listener.Close()
	}
	return errors.Join(err, s.local.close(), s.target.close())
}

// places returns the offsets of the blocks in a side's memory, which are shuffled.
func places(p *Params, owner role) []int {
	offsets := rand.New(rand.NewPCG(1, uint64(owner))).Perm(p.BlockCount())
	for i := range offsets {
		offsets[i] *= blockPitch(p)
	}
	return offsets
}

func blockPitch(p *Params) int { return (p.Size() + cacheLine - 1) &^ (cacheLine - 1) }
