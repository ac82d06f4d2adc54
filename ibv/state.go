package ibv

import (
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/rdma/enum"
	"github.com/gouct/gouct/internal/rdma/ibpath"
	"github.com/gouct/gouct/internal/rdma/uverbs"
	"github.com/gouct/gouct/internal/rdma/uverbs/abi"
	"github.com/gouct/gouct/ucs"
)

// QPState is the state of a queue pair.
type QPState uint8

// The states.
const (
	StateReset QPState = iota
	StateInit
	StateReadyToReceive
	StateReadyToSend
	StateSendDrained
	StateSendError // a UC or UD send has failed; receives go on
	StateError
)

func (s QPState) String() string {
	return enum.Name(s, "state", "reset", "init", "ready to receive", "ready to send", "send drained", "send error", "error")
}

// transitionMasks gives the attributes that each type of queue pair takes on
// entering a state. A transition fills in all that it knows, and this picks.
var transitionMasks = [StateError + 1][XRCRecv + 1]uint32{
	StateInit:           {RC: abi.MaskConnectedInit, UC: abi.MaskConnectedInit, UD: abi.MaskDatagramInit, XRCSend: abi.MaskConnectedInit, XRCRecv: abi.MaskConnectedInit},
	StateReadyToReceive: {RC: abi.MaskReliableRecv, UC: abi.MaskConnectedRecv, XRCSend: abi.MaskConnectedRecv, XRCRecv: abi.MaskReliableRecv},
	StateReadyToSend:    {RC: abi.MaskReliableSend, UC: abi.MaskSendPSN, UD: abi.MaskSendPSN, XRCSend: abi.MaskReliableSend, XRCRecv: abi.MaskXRCResponderAck},
}

// The unexported methods in this file are called under both of the pair's locks.

func (qp *QP) modify(req *abi.ModifyQP) error {
	req.QPHandle = qp.obj.handle
	if m, ok := qp.driver.(qpModifier); ok {
		m.amend(req)
	}
	return qp.obj.ctx.kernel.ModifyQP(req)
}

func (qp *QP) enter(state QPState, req *abi.ModifyQP) error {
	req.QPState, req.AttrMask = uint8(state), abi.MaskState|transitionMasks[state][qp.cfg.Type]
	if err := qp.modify(req); err != nil {
		return fmt.Errorf("from %v to %v: %w", qp.state, state, err)
	}
	qp.state = state
	return nil
}

// expect checks that a connected type of pair is in a state.
func (qp *QP) expect(state QPState) error {
	switch {
	case qp.cfg.Type == UD:
		return invalid("a UD queue pair has no connection")
	case qp.state != state:
		return invalid("the queue pair's state is %q, and the call needs %q", qp.state, state)
	}
	return nil
}

// start takes a pair from the reset state to where CreateQP leaves it.
func (qp *QP) start() error {
	qp.psn = ibpath.RandomPSN()
	port := qp.cfg.Port
	err := qp.enter(StateInit, &abi.ModifyQP{PortNum: port.Port, PkeyIndex: port.PkeyIndex, QKey: qp.cfg.QKey, QPAccessFlags: uint32(qp.access())})
	if err != nil || qp.cfg.Type != UD {
		return err
	}
	if err := qp.enter(StateReadyToReceive, &abi.ModifyQP{}); err != nil {
		return err
	}
	return qp.enter(StateReadyToSend, &abi.ModifyQP{SQPSN: qp.psn})
}

func (qp *QP) access() Access {
	possible := remoteAccess
	if qp.cfg.Type == UC {
		possible = RemoteWrite
	} else if !qp.obj.ctx.attr.Atomics {
		possible &^= RemoteAtomic
	}
	if qp.cfg.Access == 0 {
		return possible
	}
	return qp.cfg.Access & possible
}

// Connect connects the queue pair to a peer's, over the path that its [Port]
// chooses. Post the first receives before the peer can send. If the peer's port
// is unreachable, the pair is unchanged.
func (qp *QP) Connect(remote QPAddress) error {
	path, err := qp.cfg.Port.PathTo(remote.Port)
	if err != nil {
		return err
	}
	if err := qp.ReadyToReceive(path, remote.QPN, remote.PSN); err != nil {
		return err
	}
	return qp.ReadyToSend(path, qp.Address().PSN)
}

// ReadyToReceive is the first half of Connect, for callers that have their own
// path. remotePSN numbers the first packet that the peer sends. On RoCE it waits
// for the next hop's Ethernet address.
func (qp *QP) ReadyToReceive(path Path, remoteQPN, remotePSN uint32) error {
	return qp.obj.use(func() error {
		if err := errors.Join(qp.expect(StateInit), checkPath(&path), check24(remoteQPN, remotePSN)); err != nil {
			return err
		}
		return explainRoute(qp.enter(StateReadyToReceive, &abi.ModifyQP{
			Dest: uverbs.QPDest(&path.Route), PathMTU: uint8(path.MTU), PkeyIndex: path.PkeyIndex, DestQPNum: remoteQPN, RQPSN: remotePSN,
			MaxDestRdAtomic: path.ReadDepth, MinRNRTimer: uint8(path.RNRTimer),
		}), &path.Route)
	})
}

// ReadyToSend is the second half of Connect. psn numbers the first packet that
// this pair sends.
func (qp *QP) ReadyToSend(path Path, psn uint32) error {
	return qp.obj.use(func() error {
		if err := errors.Join(qp.expect(StateReadyToReceive), checkPath(&path), check24(0, psn)); err != nil {
			return err
		}
		qp.psn, qp.noReads = psn, path.ReadDepth == 0
		return qp.enter(StateReadyToSend, &abi.ModifyQP{
			SQPSN: psn, Timeout: uint8(path.AckTimeout), RetryCnt: path.Retries, RNRRetry: path.RNRRetries, MaxRdAtomic: path.ReadDepth,
		})
	})
}

func checkPath(p *Path) error {
	if !p.InRange() {
		return invalid("a field of the path is out of range: %+v", *p)
	}
	return nil
}

func explainRoute(err error, r *Route) error {
	for _, errno := range []unix.Errno{unix.ETIMEDOUT, unix.ENETUNREACH, unix.EHOSTUNREACH, unix.ENODATA} {
		if errors.Is(err, errno) {
			return fmt.Errorf("%w: no route or neighbour for %v from GID %d of port %d (try ping): %w", ucs.ErrUnreachable, r.DGID, r.SGIDIndex, r.Port, err)
		}
	}
	return err
}

// SetRNRDelay changes how long a connected peer is told to wait when it finds no
// receive posted. The device rounds it up, to at most 655 ms.
func (qp *QP) SetRNRDelay(d time.Duration) error {
	return qp.obj.use(func() error {
		if qp.cfg.Type != RC && qp.cfg.Type != XRCRecv {
			return invalid("%v has no receiver-not-ready delay", qp.cfg.Type)
		}
		if err := qp.expect(StateReadyToSend); err != nil {
			return err
		}
		return qp.modify(&abi.ModifyQP{AttrMask: abi.MaskRNRTimer, MinRNRTimer: uint8(ibpath.RNRTimerFor(d))})
	})
}

// MigrationState says whether a queue pair can move to an alternate path.
type MigrationState uint8

// The migration states.
const (
	Migrated MigrationState = iota // there is no alternate path, or it has been taken
	Rearming                       // the peer has not yet shown that it has one too
	Armed
)

// SetAlternatePath loads a second path into a connected pair. Once both ends
// have, and traffic has flowed, the pair is [Armed]: it moves there if the first
// path fails, or on [QP.Migrate], and reports [EventPathMigrated]. Linux allows
// this on InfiniBand only.
func (qp *QP) SetAlternatePath(path Path) error {
	return qp.migration(func() error {
		if err := checkPath(&path); err != nil {
			return err
		}
		return qp.modify(&abi.ModifyQP{
			AttrMask: abi.MaskAltPath | abi.MaskMigrationState, PathMigState: uint8(Rearming),
			AltDest: uverbs.QPDest(&path.Route), AltPortNum: path.Port, AltPkeyIndex: path.PkeyIndex, AltTimeout: uint8(path.AckTimeout),
		})
	})
}

// Migrate moves an [Armed] pair to its alternate path. The peer follows.
func (qp *QP) Migrate() error {
	return qp.migration(func() error {
		return qp.modify(&abi.ModifyQP{AttrMask: abi.MaskMigrationState, PathMigState: uint8(Migrated)})
	})
}

func (qp *QP) migration(step func() error) error {
	return qp.obj.use(func() error {
		if !qp.obj.ctx.attr.PathMigration || qp.cfg.Port.Address.Type != GIDInfiniBand {
			return fmt.Errorf("%w: alternate paths need InfiniBand, and a device with path migration", errors.ErrUnsupported)
		}
		if err := qp.expect(StateReadyToSend); err != nil {
			return err
		}
		return step()
	})
}

// Fail moves the queue pair to the error state, where every request, present or
// future, completes as [StatusFlushed].
func (qp *QP) Fail() error { return qp.obj.use(qp.fail) }

func (qp *QP) fail() error { return qp.enter(StateError, &abi.ModifyQP{}) }

// Reset returns the queue pair to how CreateQP left it, with the same number and
// a new PSN. Requests that are still posted get no completion, and completions
// that were not polled may be lost: to get them, call [QP.Drain] first.
func (qp *QP) Reset() error {
	return qp.obj.use(func() error {
		if err := qp.enter(StateReset, &abi.ModifyQP{}); err != nil {
			return err
		}
		unlock := lockCQs(qp.cfg.SendCQ, qp.cfg.RecvCQ)
		qp.driver.reset()
		unlock()
		// An event from the pair's last life must not end its next Drain.
		if err := qp.obj.ctx.readEvents(); err != nil {
			return err
		}
		qp.tookLastReceive.Store(false)
		return qp.start()
	})
}

// QPAttr is what the device says of a queue pair.
type QPAttr struct {
	State     QPState
	RemoteQPN uint32
	Path      Path // its ReadDepth is the requester's
	Alternate Route
	Migration MigrationState
}

// Query asks the device for the queue pair's state.
func (qp *QP) Query() (attr QPAttr, err error) {
	err = qp.obj.use(func() error {
		r, err := qp.obj.ctx.kernel.QueryQP(qp.obj.handle)
		attr = QPAttr{
			State: QPState(r.QPState), RemoteQPN: r.DestQPNum, Alternate: uverbs.RouteOfQP(&r.AltDest), Migration: MigrationState(r.PathMigState),
			Path: Path{
				Route: uverbs.RouteOfQP(&r.Dest), MTU: MTU(r.PathMTU), PkeyIndex: r.PkeyIndex, ReadDepth: r.MaxRdAtomic,
				AckTimeout: ibpath.AckTimeout(r.Timeout), Retries: r.RetryCnt, RNRTimer: ibpath.RNRTimer(r.MinRNRTimer), RNRRetries: r.RNRRetry,
			},
		}
		return err
	})
	return attr, err
}
