package fabric

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/gouct/gouct/internal/cpu/atomics"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A Remote is one of the peer's memories, and its keys. It belongs to one Rails, whose
// lock guards it.
type Remote struct {
	id    uint64
	users int
	keys  []remoteKey // by rail
	gone  bool
}

type remoteKey struct {
	key     *uct.RemoteKey
	asked   bool
	refusal error
}

// A question is a request for a key that has not been answered.
type question struct {
	remote *Remote
	lane   *lane
}

// maxQuestions is the most keys that one side may be waiting for.
const maxQuestions = 256

// ErrMemoryGone is the reason of a Diversion for memory that its owner has closed.
var ErrMemoryGone = fmt.Errorf("%w: the peer has no such memory", ucs.ErrRemoteAccess)

var divertGone = &Diversion{ErrMemoryGone}

// Remote returns the memory that the other end's Peer has under an ID, until Release. It
// asks the peer nothing.
func (rs *Rails) Remote(id uint64) *Remote {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	remote := rs.remotes[id]
	if remote == nil {
		remote = &Remote{id: id}
		rs.remotes[id] = remote
	}
	remote.users++
	return remote
}

// Release undoes one call of Remote.
func (rs *Rails) Release(remote *Remote) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	remote.users--
	if remote.users == 0 && rs.remotes[remote.id] == remote {
		delete(rs.remotes, remote.id)
	}
}

// FetchKey gets the first key to a remote, so that the peer's CPU is not needed from then
// on. It returns a Diversion if there is none.
func (rs *Rails) FetchKey(remote *Remote, lim Limit) error {
	var j Job
	j.Add(nil, nil, remote, 0)
	rs.Run(&j, lim)
	return j.Result(0)
}

// Revoke takes the news that the peer has closed a memory, which spares a lane the refusal.
func (rs *Rails) Revoke(id uint64) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if remote := rs.remotes[id]; remote != nil {
		remote.gone = true
		delete(rs.remotes, id)
	}
}

func (remote *Remote) on(r *rail) *remoteKey {
	for len(remote.keys) <= r.index {
		remote.keys = append(remote.keys, remoteKey{})
	}
	return &remote.keys[r.index]
}

func (remote *Remote) forgetKeys() {
	for i := range remote.keys {
		remote.keys[i].key = nil
	}
}

// keyTo returns the lane's key to a remote, or else a Diversion if no rail will have one.
// With neither, the job must wait, or leave the span to another rail. It needs the lock.
func (l *lane) keyTo(remote *Remote, j *Job) (*uct.RemoteKey, error) {
	rs, k := l.rails, remote.on(l.rail)
	switch {
	case remote.gone:
		return nil, divertGone
	case k.key != nil && k.key.Owner() == l.peerDomain:
		return k.key, nil
	case k.refusal != nil:
		for _, other := range rs.rails {
			if other.carries(j) && remote.on(other).refusal == nil {
				return nil, nil
			}
		}
		return nil, &Diversion{remote.on(l.rail).refusal}
	case !k.asked && len(rs.asked) < maxQuestions:
		rs.lastID++
		k.asked, rs.asked[rs.lastID] = true, question{remote, l}
		rs.tell(signal{signalHeader: signalHeader{Kind: askKey, Lane: l.id, Number: rs.lastID, Memory: remote.id}})
	}
	return nil, nil
}

// onKey takes the answer to a question. It takes the lock itself.
func (rs *Rails) onKey(s signal, q question) {
	var key *uct.RemoteKey
	var refusal error
	switch s.Kind {
	case keyGiven:
		key, refusal = q.lane.worker.device.domain.UnpackKey(s.body)
		if errors.Is(refusal, ucs.ErrClosed) { // the lane has gone, and the next asks again
			refusal = nil
		} else if refusal == nil && key.Owner() != q.lane.peerDomain {
			key, refusal = nil, badSignal("a key for another device")
		}
	case keyRefused:
		refusal = peerReason(s.body)
	}
	rs.mu.Lock()
	*q.remote.on(q.lane.rail) = remoteKey{key: key, refusal: refusal}
	rs.refusal = cmp.Or(refusal, rs.refusal)
	q.remote.gone = q.remote.gone || s.Kind == memoryGone
	if s.Kind == laneGone {
		q.lane.fail(errLaneClosed)
	}
	rs.mu.Unlock()
	rs.kick()
}

// A Word is the operand of an atomic operation in a peer's memory.
type Word struct {
	Remote *Remote
	Offset uint64
	// Inset is how many bytes the word lies past a multiple of 8 in the peer's addresses,
	// and Whole says that all of those 8 bytes are in the memory.
	Inset uint64
	Whole bool
}

// Atomic applies a to an aligned word, and returns what that held. It uses the job for
// that, and may return a Diversion, in which case nothing has been done.
//
// What the device lacks is a loop of compare-and-swaps, since the peer's CPU would not be
// atomic against its device.
func (rs *Rails) Atomic(j *Job, a uct.Atomic, w Word, lim Limit) (uint64, error) {
	attributes := rs.link.worker.iface.Attributes()
	switch {
	case a.Size == 8 && attributes.Atomic64.Has(a.Op) || a.Size == 4 && attributes.Atomic32.Has(a.Op):
		return rs.atomic(j, a, w.Remote, w.Offset, lim)
	case !attributes.Atomic64.Has(uct.AtomicCompareSwap):
		return 0, &Diversion{fmt.Errorf("the device has no atomic operations: %w", errors.ErrUnsupported)}
	case !w.Whole:
		return 0, fmt.Errorf("the device has no 32-bit atomics, and the 64-bit word around offset %d is not all shared: %w", w.Offset, errors.ErrUnsupported)
	}
	shift, mask := 8*w.Inset, ^uint64(0)>>(64-8*a.Size)
	for guess := uint64(0); ; {
		old := guess >> shift & mask
		next := old
		atomics.Apply64(atomics.Op(a.Op), &next, a.Value, a.Compare)
		swap := uct.Atomic{Op: uct.AtomicCompareSwap, Size: 8, Compare: guess, Value: guess&^(mask<<shift) | next&mask<<shift}
		seen, err := rs.atomic(j, swap, w.Remote, w.Offset-w.Inset, lim)
		if err != nil || seen == guess {
			return old, err
		}
		guess = seen
	}
}

// wordBytes gives an atomic's span its length. Nothing is stored in it.
var wordBytes [8]byte

func (rs *Rails) atomic(j *Job, a uct.Atomic, remote *Remote, offset uint64, lim Limit) (uint64, error) {
	j.Reset()
	j.Add(wordBytes[:a.Size], nil, remote, offset)
	j.operation = a
	j.atomic = &j.operation
	rs.Run(j, lim)
	j.atomic = nil
	return j.old, j.Result(0)
}
