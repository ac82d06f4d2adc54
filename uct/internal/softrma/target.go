package softrma

import (
	"github.com/gouct/gouct/internal/fifo"
	"github.com/gouct/gouct/uct"
)

// A reply waits for room in the channel. That of a get reads the region only
// as it leaves, so a waiting reply holds no payload and no lock.
type reply struct {
	kind  kind // of the request, or kindRefusal
	why   refusal
	size  uint8 // of value
	value [8]byte
	rest  span // of a get
}

// Refused reports whether this side has refused an access. Nothing that the peer
// sent after it may take effect, since it may announce that access as done.
func (l *Link) Refused() bool { return l.refused }

func (l *Link) refuse(why refusal) {
	l.refused = true
	l.replies.Push(reply{kind: kindRefusal, why: why})
	l.sendReplies()
}

func (l *Link) startPut(s span, data []byte) {
	l.arriving, l.rest = kindPut, s
	l.continuePut(func(dst []byte) (int, error) {
		copy(dst, data)
		return len(data), nil
	})
}

func (l *Link) continuePut(read Reader) {
	var n int
	if !l.refused {
		var fault error
		why := l.table.touch(l.rest, uct.RemoteWrite, func(dst []byte) { n, fault = read(dst) })
		if fault != nil {
			why = faulted
		}
		if why == 0 {
			l.rest.advance(n)
			return
		}
		l.refuse(why)
	}
	n, _ = read(nil) // which touches nothing
	l.rest.advance(n)
}

func (l *Link) serveGet(s span) error {
	if l.refused {
		return nil
	}
	// Checked now as well, so that nothing behind a bad get takes effect.
	_, e, why := l.table.acquire(s, uct.RemoteRead)
	if why != 0 {
		l.refuse(why)
		return nil
	}
	e.release()
	return l.reply(reply{kind: kindGet, rest: s})
}

func (l *Link) serveAtomic(request []byte, fetch bool) error {
	a, valid := atomicAt(request)
	if !valid {
		return violation("atomic operation %d on %d bytes", a.Op, a.Size)
	}
	if l.refused {
		return nil
	}
	s, r := spanAt(request, 0), reply{kind: kindFetch, size: a.Size}
	if why := l.table.atomic(s.key, s.offset, a, r.value[:]); why != 0 {
		l.refuse(why)
	} else if fetch {
		return l.reply(r)
	}
	return nil
}

func (l *Link) reply(r reply) error {
	if l.refused {
		return nil
	}
	if l.replies.Len() == maxReplies {
		return violation("more than %d requests without reading their replies", maxReplies)
	}
	l.replies.Push(r)
	if l.replies.Len() == 1 {
		l.sendReplies()
	}
	return nil
}

func (l *Link) sendReplies() (sent int) {
	for ; l.replies.Len() > 0; sent++ {
		if sent == burst {
			l.runnable = true
			break
		}
		r := l.replies.At(0)
		if l.sendReply(r) != nil {
			break
		}
		if r.kind == kindRefusal {
			l.replies = fifo.Queue[reply]{}
		} else if r.rest.length == 0 {
			l.replies.Pop()
		}
	}
	return sent
}

func (l *Link) sendReply(r *reply) error {
	var h header
	switch r.kind {
	case kindRefusal:
		return l.send(append(h.bare(kindRefusal), byte(r.why)), nil)
	case kindFetch, kindFlush:
		return l.send(h.bare(kindReply), r.value[:r.size])
	}
	var err error
	n := int(min(r.rest.length, uint64(l.maxPayload)))
	why := l.table.touch(r.rest, uct.RemoteRead, func(src []byte) { err = l.send(h.bare(kindReply), src[:n]) })
	if why != 0 { // the region was closed under the get, or has faulted
		l.refused, *r = true, reply{kind: kindRefusal, why: why}
		return l.sendReply(r)
	}
	if err == nil {
		r.rest.advance(n)
	}
	return err
}
