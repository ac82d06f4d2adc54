package verbs

import (
	"errors"
	"io"
	"slices"

	"github.com/gouct/gouct/ibv"
)

// pollBatch is the most completions that one poll takes.
const pollBatch = 32

// A watcher wakes a sleeper when a descriptor is readable.
type watcher interface {
	Watch(fd int) error
	Unwatch(fd int) error
}

// A queue is what every verbs interface has: one completion queue, on which the
// worker can sleep, and a list of the objects to close with it.
type queue struct {
	*domain
	host    watcher
	channel *ibv.CompChannel
	cq      *ibv.CQ
	owned   []io.Closer

	failure error // why the queue cannot be armed any more
	armed   bool
	wcs     [pollBatch]ibv.WC
	early   []ibv.WC // taken by Arm, since verbs cannot peek
}

// open leaves what it has made to Close, even if it fails.
func (q *queue) open(d *domain, host watcher, entries int) (err error) {
	q.domain = d
	q.channel, err = d.device.CreateCompChannel()
	if err != nil {
		return err
	}
	q.own(q.channel)
	if q.cq, err = d.device.CreateCQ(ibv.CQConfig{Entries: entries, Channel: q.channel}); err != nil {
		return err
	}
	q.own(q.cq)
	if err := host.Watch(q.channel.Fd()); err != nil {
		return err
	}
	q.host = host
	return nil
}

func (q *queue) own(object io.Closer) { q.owned = append(q.owned, object) }

// register registers memory until Close.
func (q *queue) register(buf []byte, access ibv.Access) (*ibv.MR, error) {
	mr, err := q.pd.Register(buf, access)
	if err == nil {
		q.own(mr)
	}
	return mr, err
}

// poll returns the next completions, which are valid until it or Arm is called
// again.
func (q *queue) poll() ([]ibv.WC, error) {
	if early := q.early; len(early) > 0 {
		q.early = nil
		return early, nil
	}
	n, err := q.cq.Poll(q.wcs[:])
	if err == nil {
		err = q.failure
	}
	return q.wcs[:n], err
}

// Arm is driver.Interface.Arm for the completion queue.
func (q *queue) Arm() bool {
	if q.failure != nil {
		return true
	}
	if err := q.arm(); err != nil {
		// The device is gone, and its descriptor would stay readable for ever.
		q.failure = errors.Join(err, q.unwatch())
		return false
	}
	return len(q.early) == 0
}

func (q *queue) arm() (err error) {
	for {
		cq, err := q.channel.TryNext()
		if err != nil {
			return err
		} else if cq == nil {
			break
		}
		q.armed = false
	}
	if !q.armed {
		if err := q.cq.Arm(false); err != nil {
			return err
		}
		q.armed = true
	}
	q.early, err = q.poll()
	return err
}

func (q *queue) unwatch() error {
	host := q.host
	q.host = nil
	if host == nil {
		return nil
	}
	return host.Unwatch(q.channel.Fd())
}

// Close closes the owned objects, newest first.
func (q *queue) Close() error {
	err := q.unwatch()
	for _, object := range slices.Backward(q.owned) {
		err = errors.Join(err, object.Close())
	}
	return err
}
