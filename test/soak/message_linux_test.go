package soak

import (
	"errors"

	"github.com/gouct/gouct/ucs"
)

// sendBurst sends active and tagged messages of every form, numbered as one run.
func (l *lane) sendBurst() (err error) {
	forms := []func() error{l.amShort, l.amShort, l.amShortV, l.amBcopy, l.amZcopy}
	if l.ep.OffloadsTags() {
		forms = append(forms, l.tagShort, l.tagBcopy, l.tagZcopy, l.tagRendezvous, l.tagRequest)
	}
	form := pick(l.random, forms...)
	for n := sizeUpTo(l.random, 64); n > 0 && err == nil; n-- {
		if oneIn(l.random, 4) {
			form = pick(l.random, forms...)
		}
		err = form()
	}
	return err
}

func (l *lane) messageSize(limit int) int { return sizeUpTo(l.random, min(limit, l.Slot)) }

// numbered gives a message its number only as it is accepted, since other lanes
// may send while this one waits.
func (l *lane) numbered(n int, try func(stamp) error) error {
	err := try(newStamp(l.Connection, l.sent.Load(), n))
	if err == nil {
		l.sent.Add(1)
	}
	return err
}

// sendCopy sends a message of up to limit bytes whose buffer is free on return.
func (l *lane) sendCopy(limit int, try func(stamp) error) error {
	n := l.messageSize(limit+1) - 1
	return l.post(n, func() error { return l.numbered(n, try) })
}

// sendInPlace sends a message of up to limit bytes from registered memory.
func (l *lane) sendInPlace(limit int, try func(stamp, []byte, *ucs.Completion) error) error {
	buf := l.out[:l.messageSize(limit)]
	defer poison(buf)
	return l.do(len(buf), func(c *ucs.Completion) error {
		return l.numbered(len(buf), func(s stamp) error {
			copy(buf, s.payload())
			return try(s, buf, c)
		})
	})
}

func (l *lane) amShort() error {
	return l.sendCopy(l.attr.Am.MaxShort-stampSize, func(s stamp) error { return l.ep.AmShort(stampedID, uint64(s), s.payload()) })
}

func (l *lane) amShortV() error {
	return l.sendCopy(l.attr.Am.MaxShort-stampSize, func(s stamp) error {
		return l.ep.AmShortV(stampedID, [][]byte{s.bytes(), s.payload()})
	})
}

func (l *lane) amBcopy() error {
	return l.sendCopy(l.attr.Am.MaxBcopy-stampSize, func(s stamp) error {
		// Half of the packers use less than they asked for.
		size := pick(l.random, stampSize+s.length(), l.attr.Am.MaxBcopy)
		_, err := l.ep.AmBcopy(stampedID, size, func(dst []byte) int { return copy(dst, s.bytes()) + copy(dst[stampSize:], s.payload()) })
		return err
	})
}

func (l *lane) amZcopy() error {
	return l.sendInPlace(l.attr.Am.MaxZcopy-stampSize, func(s stamp, buf []byte, c *ucs.Completion) error {
		return l.ep.AmZcopy(stampedID, s.bytes(), l.scatter(buf, l.attr.Am.MaxIOV), c)
	})
}

func (l *lane) tagShort() error {
	return l.sendCopy(l.attr.Tag.MaxShort, func(s stamp) error { return l.ep.TagShort(uint64(s), s.payload()) })
}

func (l *lane) tagBcopy() error {
	return l.sendCopy(l.attr.Tag.MaxBcopy, func(s stamp) error {
		_, err := l.ep.TagBcopy(uint64(s), immediate(s), s.length(), func(dst []byte) int { return copy(dst, s.payload()) })
		return err
	})
}

func (l *lane) tagZcopy() error {
	return l.sendInPlace(l.attr.Tag.MaxZcopy, func(s stamp, buf []byte, c *ucs.Completion) error {
		return l.ep.TagZcopy(uint64(s), immediate(s), l.scatter(buf, l.attr.Tag.MaxIOV), c)
	})
}

func (l *lane) tagRequest() error {
	return l.sendCopy(l.attr.Tag.MaxRequest, func(s stamp) error { return l.ep.TagRendezvousRequest(uint64(s), s.payload()) })
}

func (l *lane) tagRendezvous() error {
	var offered stamp
	err := l.sendInPlace(l.attr.Tag.MaxRendezvous, func(s stamp, buf []byte, c *ucs.Completion) error {
		id, err := l.ep.TagRendezvous(uint64(s), s.bytes(), buf, l.region, c)
		if err == nil {
			offered, l.offers[s] = s, id
		}
		return err
	})
	delete(l.offers, offered)
	if errors.Is(err, ucs.ErrCanceled) {
		return l.ep.Err() // nil if the peer's software fetched the data
	}
	return err
}

func immediate(s stamp) uint64 { return ^uint64(s) }
