package mlx5

import (
	"fmt"
	"sync/atomic"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/fifo"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/rcproto"
)

// A roster numbers the endpoints of a DC interface. A number is a seat and, above that,
// a count of the seat's uses, so that a late message does not reach a seat's next holder.
type roster struct {
	pages []*rosterPage
	free  fifo.Queue[uint32] // the last number of each free seat, longest free first
	count int
}

const (
	seatBits     = 20
	seatMask     = 1<<seatBits - 1
	seatsPerPage = 512
	seatWordSize = 4
	seatSize     = 2 * seatWordSize
)

type rosterPage struct {
	pairs [seatsPerPage]*dcPair
	seats []byte
	at    rcproto.Remote // seats, to the device and to peers
}

// A seat is all the locked memory of an endpoint.
type seat [seatSize]byte

// number is the holder's or zero, and is what its peer reads.
func (s *seat) number() *uint32 { return mem.Uint32(s[:]) }

// echo is what the holder last read from its peer's seat.
func (s *seat) echo() *uint32 { return mem.Uint32(s[seatWordSize:]) }

func (r *roster) add(q *dcPair) error {
	if r.free.Len() == 0 {
		if err := r.grow(q.dev, q.ep.Host()); err != nil {
			return err
		}
	}
	q.number = r.free.Pop() + 1<<seatBits
	if q.number <= seatMask { // the count has wrapped, and no number may be zero
		q.number += 1 << seatBits
	}
	page, i := r.place(q.number)
	page.pairs[i], q.seat = q, (*seat)(page.seats[i*seatSize:])
	atomic.StoreUint32(q.seat.number(), q.number)
	r.count++
	return nil
}

func (r *roster) grow(dev *dcDevice, host *driver.EndpointHost) error {
	first := uint32(len(r.pages) * seatsPerPage)
	if first > seatMask {
		return fmt.Errorf("%w: a DC interface takes up to %d endpoints", ucs.ErrInvalid, first)
	}
	page := &rosterPage{seats: make([]byte, seatsPerPage*seatSize)}
	err := host.Command(func() (err error) {
		page.at, err = dev.makeKey(page.seats, devx.LocalWrite|devx.RemoteRead)
		return err
	})
	if err != nil {
		return err
	}
	r.pages = append(r.pages, page)
	for i := range uint32(seatsPerPage) {
		r.free.Push(first + i)
	}
	return nil
}

func (r *roster) remove(q *dcPair) {
	page, i := r.place(q.number)
	page.pairs[i] = nil
	atomic.StoreUint32(q.seat.number(), 0)
	r.free.Push(q.number)
	r.count--
}

func (r *roster) place(number uint32) (page *rosterPage, i uint32) {
	return r.pages[number&seatMask/seatsPerPage], number % seatsPerPage
}

// locate returns the device's address of an endpoint's seat.
func (r *roster) locate(number uint32) rcproto.Remote {
	page, i := r.place(number)
	return rcproto.Remote{Addr: page.at.Addr + uint64(i)*seatSize, Key: page.at.Key}
}

// find takes any number from the wire, and returns nil unless it is an open endpoint's.
func (r *roster) find(number uint32) *rcproto.Endpoint {
	if int(number&seatMask/seatsPerPage) >= len(r.pages) {
		return nil
	}
	if page, i := r.place(number); page.pairs[i] != nil && page.pairs[i].number == number {
		return page.pairs[i].ep
	}
	return nil
}
