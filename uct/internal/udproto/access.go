package udproto

import (
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/softrma"
)

// A stream is the part of a session that is about one endpoint: a local one,
// which sends requests, or a remote one, which is sent replies. It is a
// softrma.Channel.
type stream struct {
	session *session
	subject uint64
	access  *softrma.Link // made on first use
	kind    recordKind
	listed  bool // in iface.busy
}

// maxTargets bounds the endpoints of one peer that use remote access.
const maxTargets = 1 << 16

func (st *stream) Send(header, payload []byte) error {
	d, ok := st.session.begin(st.subject, len(header)+len(payload))
	if !ok {
		return ucs.ErrNoResource
	}
	copy(d.body[copy(d.body, header):], payload)
	st.session.commit(d, st.kind, len(d.body))
	return nil
}

func (st *stream) SendPacked(header []byte, size int, pack uct.Packer) (int, error) {
	return st.pack(st.kind, header, size, pack)
}

func (st *stream) pack(kind recordKind, header []byte, size int, pack uct.Packer) (int, error) {
	d, ok := st.session.begin(st.subject, len(header)+size)
	if !ok {
		return 0, ucs.ErrNoResource
	}
	n, err := driver.Pack(pack, d.body[copy(d.body, header):])
	if err == nil {
		st.session.commit(d, kind, len(header)+n)
	}
	return n, err
}

func (st *stream) openAccess(host softrma.Host) {
	st.access = softrma.NewLink(st, st.session.maxRecord(), &st.session.iface.domain.Table, host)
}

// carryOn has Progress send what the stream's last call has left unsent.
func (st *stream) carryOn() {
	if i := st.session.iface; !st.listed && st.access.Busy() {
		st.listed, i.busyMayRun = true, true
		i.busy.Push(st)
	}
}

// serveBusy gives each busy stream a turn, starting with another each time.
func (i *iface) serveBusy() (sent int) {
	i.lane = laneBusy
	defer func() { i.lane = lanePosted }()
	runnable := false
	for n := i.busy.Len(); n > 0; n-- {
		st := i.busy.Pop()
		st.listed = st.access.Busy()
		if st.listed {
			i.busy.Push(st) // before any callback, which may panic
			sent += st.access.Progress()
			runnable = runnable || st.access.Runnable()
		}
	}
	if i.busy.Len() > 1 {
		i.busy.Push(i.busy.Pop())
	}
	// A callback may have listed a stream, and only sending runs callbacks.
	i.busyMayRun = runnable || sent > 0
	return sent
}

// maxPartners bounds the endpoints of one peer that connect to endpoints here.
const maxPartners = 1 << 20

func (s *session) notePartner(from, to uint64) {
	if len(s.partners) == maxPartners {
		s.violated("connections from more than %d endpoints", maxPartners)
		return
	}
	if s.partners == nil {
		s.partners = map[uint64]uint64{}
	}
	s.partners[from] = to
}

func (s *session) serveRequest(request []byte) {
	if to, paired := s.partners[s.subject]; paired && s.iface.endpoints[to] == nil {
		return // its partner has closed, and it has been told
	}
	if s.target == nil {
		if len(s.targets) == maxTargets {
			s.violated("remote accesses from more than %d endpoints", maxTargets)
			return
		}
		if s.targets == nil {
			s.targets = map[uint64]*stream{}
		}
		s.target = &stream{session: s, subject: s.subject, kind: recordReply}
		s.target.openAccess(nil)
		s.targets[s.subject] = s.target
	}
	if err := s.target.access.Receive(request); err != nil {
		s.violated("a bad request: %v", err)
	} else {
		s.target.carryOn()
	}
}

func (s *session) dropTarget(id uint64) {
	if target := s.targets[id]; target != nil {
		target.access.Abort(nil)
		delete(s.targets, id)
		if s.target == target {
			s.target = nil
		}
	}
}

func (e *endpoint) receiveReply(reply []byte) {
	if e.refused {
		return
	}
	if err := e.remote().Receive(reply); err != nil {
		e.refused = true
		e.host.Fail(err)
	}
}

func (e *endpoint) remote() *softrma.Link {
	if e.access == nil {
		e.openAccess(e.host)
	}
	return e.access
}

func (e *endpoint) PutShort(data []byte, key *uct.RemoteKey, offset uint64) error {
	return e.remote().PutShort(data, key, offset)
}

func (e *endpoint) PutBcopy(size int, pack uct.Packer, key *uct.RemoteKey, offset uint64) (int, error) {
	return e.remote().PutBcopy(size, pack, key, offset)
}

func (e *endpoint) PutZcopy(iov []uct.IOV, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	e.BeginBatch()
	return e.endTransfer(e.remote().PutZcopy(iov, key, offset, comp))
}

func (e *endpoint) GetBcopy(dst []byte, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	e.BeginBatch()
	return e.endTransfer(e.remote().GetBcopy(dst, key, offset, comp))
}

func (e *endpoint) GetZcopy(iov []uct.IOV, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	e.BeginBatch()
	return e.endTransfer(e.remote().GetZcopy(iov, key, offset, comp))
}

func (e *endpoint) endTransfer(err error) error {
	e.carryOn()
	e.EndBatch()
	return err
}

func (e *endpoint) Atomic(a uct.Atomic, key *uct.RemoteKey, offset uint64, result []byte, comp *ucs.Completion) error {
	return e.remote().Atomic(a, key, offset, result, comp)
}

func (e *endpoint) Fence() {
	if e.access != nil {
		e.access.Fence()
	}
}
