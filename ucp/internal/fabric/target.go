package fabric

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// target is the side of some Rails that the peer reads and writes. Its device does the
// work, so all that is left is to open lanes and give out keys. Both can be slow, and so
// run on goroutines of their own, of which the peer can start only a bounded number.
type target struct {
	lanes   map[uint64]*targetLane
	closing map[uint64]*targetLane // those that the peer has dropped
	busy    int                    // goroutines
}

type targetLane struct {
	berth
	rail   uint8
	device string // once chosen
	ready  bool
}

const (
	maxTargetLanes = maxRails * numRoles
	// maxBacklog is far more than a correct peer can have waiting for answers.
	maxBacklog = 16 * maxQuestions
	probeSize  = 8
)

var errAllPaired = fmt.Errorf("%w: each of its devices already belongs to another rail", ucs.ErrUnreachable)

// serve answers a signal on a goroutine of its own. It needs the lock.
func (rs *Rails) serve(question signal, answer func() signal) error {
	if rs.target.busy+len(rs.outbox) > maxBacklog {
		return badSignal("more signals than it reads answers to")
	}
	rs.target.busy++
	go func() {
		s := answer()
		s.Lane, s.Rail = question.Lane, question.Rail
		rs.mu.Lock()
		defer rs.mu.Unlock()
		rs.target.busy--
		rs.tell(s)
	}()
	return nil
}

func reasonFor(kind signalKind, number uint64, err error) signal {
	return signal{signalHeader{Kind: kind, Number: number}, reasonBytes(err)}
}

func (rs *Rails) onOpenLane(s signal) error {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	switch {
	case rs.err != nil:
		return nil
	case len(s.body) < ipSize || rs.target.find(s.Lane) != nil || len(rs.target.lanes) == maxTargetLanes:
		return badSignal("an impossible request for a lane")
	}
	t := &targetLane{rail: s.Rail}
	rs.target.lanes[s.Lane] = t
	return rs.serve(s, func() signal {
		answer, err := rs.openTarget(t, s)
		if err != nil {
			return reasonFor(laneRefused, 0, err) // and the peer drops it
		}
		return answer
	})
}

func (rs *Rails) openTarget(t *targetLane, s signal) (signal, error) {
	var ip netip.Addr
	if given := [ipSize]byte(s.body); given != [ipSize]byte{} {
		ip = netip.AddrFrom16(given).Unmap()
	}
	name, err := rs.pairWith(t, ip, s.Number > 0)
	if err != nil {
		return signal{}, err
	}
	// Closing it must stop the lane's writes. It needs no OnFailure, since the peer notices one too.
	if err := t.open(rs, nil, name, uct.EndpointConfig{OwnTarget: true, MaxSendQueue: shortQueue}); err != nil {
		return signal{}, err
	}
	ctx, cancel := context.WithTimeout(context.Background(), rs.transport.node.config.Patience)
	defer cancel()
	if err := t.connect(ctx, s.body[ipSize:]); err != nil {
		return signal{}, err
	}
	key, err := t.keyTo(t.worker.device.probe)
	if err != nil {
		return signal{}, err
	}
	rs.mu.Lock()
	t.ready = true
	rs.mu.Unlock()
	address := t.address()
	return signal{signalHeader{Kind: laneOpened, Number: uint64(len(address))}, append(address, key...)}, nil
}

// pairWith chooses the device for a lane whose other end has the given address. Each
// device belongs to one rail, so that a rail which has failed comes back on the same one.
func (rs *Rails) pairWith(t *targetLane, address netip.Addr, retry bool) (string, error) {
	var devices []uct.Device
	if !rs.OneSided() || t.rail > 0 {
		var err error
		if devices, err = rs.transport.candidates(address); err != nil {
			return "", err
		}
	}
	rs.mu.Lock()
	defer rs.mu.Unlock()
	taken := map[string]bool{}
	if rs.OneSided() {
		t.device = rs.link.worker.device.name
		if t.rail == 0 {
			return t.device, nil
		}
		taken[portOf(t.device)], t.device = true, ""
	}
	for _, other := range rs.target.lanes {
		if other.rail == t.rail && other.device != "" {
			t.device = other.device
			return t.device, nil
		}
		taken[portOf(other.device)] = true
	}
	free := slices.Clone(devices)
	if int(t.rail) < len(devices) { // the rails beyond those share
		free = slices.DeleteFunc(free, func(d uct.Device) bool { return taken[portOf(d.Name)] })
	}
	if len(free) == 0 {
		return "", errAllPaired
	}
	// The best is the one in the peer's subnet. Without addresses, hosts tend to be cabled
	// alike. If that has failed, there is no telling which device the peer's reaches.
	alike := devices[int(t.rail)%len(devices)].Name
	switch {
	case retry:
		t.device = free[rand.IntN(len(free))].Name
	case !address.IsValid() && slices.ContainsFunc(free, func(d uct.Device) bool { return d.Name == alike }):
		t.device = alike
	default:
		t.device = free[0].Name
	}
	return t.device, nil
}

// keyTo registers a memory with the lane's device, and returns its key.
func (t *targetLane) keyTo(m *Memory) ([]byte, error) {
	d := t.worker.device
	t.mu.Lock()
	if t.closed {
		t.mu.Unlock()
		return nil, errLaneClosed
	}
	d.retain()
	t.mu.Unlock()
	defer d.release()
	region, err := m.register(d)
	if err != nil {
		return nil, err
	}
	return region.PackKey()
}

func (t *target) find(id uint64) *targetLane { return cmp.Or(t.lanes[id], t.closing[id]) }

func (rs *Rails) onDropLane(s signal) error {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	t := rs.target.find(s.Lane)
	if t != nil {
		delete(rs.target.lanes, s.Lane)
		rs.target.closing[s.Lane] = t
	}
	return rs.serve(s, func() signal {
		if t != nil {
			t.close()
		}
		rs.mu.Lock()
		defer rs.mu.Unlock()
		delete(rs.target.closing, s.Lane)
		return signal{signalHeader: signalHeader{Kind: laneDropped}}
	})
}

// onFenceLane closes the lane before it returns, which holds up the link meanwhile.
func (rs *Rails) onFenceLane(s signal) {
	rs.mu.Lock()
	t := rs.target.find(s.Lane)
	rs.mu.Unlock()
	if t != nil {
		t.close()
	}
}

func (rs *Rails) onAskKey(s signal) error {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	t := rs.target.lanes[s.Lane]
	ready := t != nil && t.ready
	return rs.serve(s, func() signal {
		kind, key, err := laneGone, []byte(nil), errLaneClosed
		if m := rs.peer.Memory(s.Memory); m == nil {
			kind = memoryGone
		} else if ready {
			key, err = t.keyTo(m)
		}
		switch {
		case err == nil:
			kind = keyGiven
		case errors.Is(err, errLaneClosed):
		case errors.Is(err, ucs.ErrClosed):
			kind = memoryGone
		default:
			rs.noteRefusal(err)
			return reasonFor(keyRefused, s.Number, err)
		}
		return signal{signalHeader{Kind: kind, Number: s.Number}, key}
	})
}

// Register registers a memory with the link's device, ahead of the peer's asking for it.
// Status tells of a failure.
func (rs *Rails) Register(m *Memory) {
	rs.mu.Lock()
	if rs.err != nil { // and the link may be closed
		rs.mu.Unlock()
		return
	}
	d := rs.link.worker.device
	d.retain()
	rs.mu.Unlock()
	defer d.release()
	if _, err := m.register(d); err != nil && !errors.Is(err, ucs.ErrClosed) {
		rs.noteRefusal(err)
	}
}

func (rs *Rails) noteRefusal(err error) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	rs.refusal = err
}

var errNoRails = fmt.Errorf("%w: its Config.Devices does not name several interfaces", ucs.ErrUnreachable)

// Decline is Receive for a connection that has no Rails. It returns the message to answer
// with, if any.
func Decline(message []byte) ([]byte, error) {
	s, err := decodeSignal(message)
	switch {
	case err != nil:
		return nil, err
	case s.Kind == openLane:
		s.Kind, s.body = laneRefused, reasonBytes(errNoRails)
	case s.Kind == dropLane:
		s.Kind = laneDropped
	case s.Kind == fenceLane:
		return nil, nil
	default:
		return nil, badSignal("a signal about no rail")
	}
	return s.encode(), nil
}
