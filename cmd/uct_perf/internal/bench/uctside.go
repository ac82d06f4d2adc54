package bench

import (
	"context"
	"errors"
	"fmt"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// The ids of a test's active messages.
const (
	dataID uct.AmID = iota
	// endID tells the target of one-sided operations that a round is over.
	endID
)

// uctSide is one side of a test of package uct.
type uctSide struct {
	spinner
	post   func(s *slot, number uint64) error
	inline inlinePost // what post does, if a stream does that itself
	key    *uct.RemoteKey
	comp   ucs.Completion
	// How many operations of a stream may be unfinished, and unacknowledged.
	outstanding int
	ahead       uint64

	worker         *uct.Worker
	domain         *uct.Domain
	iface          *uct.Interface
	ep             *uct.Endpoint
	source, target *uct.Region
}

// openUCT opens the transport, and settles p's layout and device.
func openUCT(ctx context.Context, transport uct.Transport, p *Params, r role) (_ side, err error) {
	s := &uctSide{}
	s.ctx, s.fail = context.WithCancelCause(ctx)
	defer func() {
		if err != nil {
			err = errors.Join(err, s.close())
		}
	}()
	if err := s.openInterface(transport, p); err != nil {
		return nil, err
	}
	p.Layout, err = chooseLayout(p, s.iface.Attributes())
	if err != nil {
		return nil, fmt.Errorf("%v: %w", s.domain, err)
	}
	s.buffers, err = newBuffers(p, r)
	if err != nil {
		return nil, err
	}
	s.progress, s.onModel = s.worker.Progress, s.domain.Device().Model
	if err := s.allocate(); err != nil {
		return nil, err
	}
	s.ep, err = s.newEndpoint()
	if err != nil {
		return nil, err
	}
	return s, errors.Join(
		s.iface.SetHandler(dataID, s.handler()),
		s.iface.SetHandler(endID, func(uct.Message) { s.ended = true }))
}

func (s *uctSide) openInterface(transport uct.Transport, p *Params) (err error) {
	s.domain, err = transport.Open(p.Device)
	if err != nil {
		return err
	}
	p.Device = s.domain.Device().Name
	s.worker, err = uct.NewWorker()
	if err != nil {
		return err
	}
	s.iface, err = s.domain.OpenInterface(s.worker, uct.InterfaceConfig{})
	return err
}

func (s *uctSide) newEndpoint() (*uct.Endpoint, error) {
	return s.iface.NewEndpoint(uct.EndpointConfig{OnFailure: func(_ *uct.Endpoint, err error) { s.fail(err) }})
}

func (s *uctSide) allocate() (err error) {
	s.source, err = s.newRegion(0)
	if err != nil {
		return err
	}
	s.target, err = s.newRegion(s.params.Test.op.access())
	if err != nil {
		return err
	}
	s.attach(s.source.Bytes(), s.target.Bytes())
	return nil
}

func (s *uctSide) newRegion(access uct.Access) (*uct.Region, error) {
	if s.params.GoMemory {
		area, err := fromHeap(s.areaSize())
		if err != nil {
			return nil, err
		}
		return s.domain.Register(area, access)
	}
	return s.domain.Allocate(s.areaSize(), access)
}

func (s *uctSide) address() []byte { return s.ep.Address() }

func (s *uctSide) connect(peer []byte) (key []byte, err error) {
	if s.role == loopback {
		// Not every transport lets an endpoint connect to itself.
		mirror, err := s.newEndpoint()
		if err != nil {
			return nil, err
		}
		if err := mirror.Connect(peer); err != nil {
			return nil, err
		}
		peer = mirror.Address()
	}
	if err := s.ep.Connect(peer); err != nil || s.target.Access() == 0 {
		return nil, err
	}
	return s.target.PackKey()
}

func (s *uctSide) aim(packed []byte) (err error) {
	var key *uct.RemoteKey
	if s.target.Access() != 0 {
		key, err = s.domain.UnpackKey(packed)
		if err != nil {
			return err
		}
	}
	s.post, s.key = s.poster(key), key
	return nil
}

// handler returns the receiver of the test's active messages. Like
// ucx_perftest's, it reads one byte, unless the run is checked.
func (s *uctSide) handler() uct.Handler {
	receive := func(m uct.Message) {
		s.seen = m.Data[0]
		s.arrived++
	}
	if s.role == client && s.params.Test.shape == stream {
		receive = func(ack uct.Message) { s.arrived += uint64(ack.Data[0] - byte(s.arrived)) }
	}
	if !s.params.Verify {
		return receive
	}
	return func(m uct.Message) {
		receive(m)
		s.land(m.Data)
	}
}

func (s *uctSide) await(ctx context.Context) {
	_ = s.worker.ProgressUntil(ctx, nil) // it ends with ctx
}

func (s *uctSide) close() error {
	s.fail(nil)
	var errs []error
	if s.worker != nil {
		errs = append(errs, s.worker.Close())
	}
	if s.domain != nil {
		errs = append(errs, s.domain.Close())
	}
	return errors.Join(errs...)
}
