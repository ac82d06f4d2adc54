package bench

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"
)

// threads is a side made of several, which run at once. Each has a worker and buffers of
// its own, and talks to the peer's thread of the same number.
type threads struct {
	sides []side
	stop  context.CancelCauseFunc
}

func openThreads(ctx context.Context, p *Params, r role) (side, error) {
	t := new(threads)
	ctx, t.stop = context.WithCancelCause(ctx)
	for range p.threads() {
		s, err := openThread(ctx, p, r)
		if err != nil {
			return nil, errors.Join(err, t.close())
		}
		t.sides = append(t.sides, s)
	}
	return t, nil
}

// bundle joins the addresses or keys of all threads.
func bundle(parts [][]byte) []byte {
	b, _ := json.Marshal(parts) // bytes always encode
	return b
}

func (t *threads) unbundle(b []byte) (parts [][]byte, err error) {
	if json.Unmarshal(b, &parts) != nil || len(parts) != len(t.sides) {
		return nil, fmt.Errorf("the peer does not have %d threads", len(t.sides))
	}
	return parts, nil
}

func (t *threads) address() []byte {
	var addresses [][]byte
	for _, s := range t.sides {
		addresses = append(addresses, s.address())
	}
	return bundle(addresses)
}

func (t *threads) connect(peer []byte) ([]byte, error) {
	addresses, err := t.unbundle(peer)
	keys := make([][]byte, len(t.sides))
	for i := 0; i < len(keys) && err == nil; i++ {
		keys[i], err = t.sides[i].connect(addresses[i])
	}
	return bundle(keys), err
}

func (t *threads) aim(key []byte) error {
	keys, err := t.unbundle(key)
	for i := 0; i < len(keys) && err == nil; i++ {
		err = t.sides[i].aim(keys[i])
	}
	return err
}

func (t *threads) model() bool          { return t.sides[0].model() }
func (t *threads) longestRound() uint64 { return t.sides[0].longestRound() }

func (t *threads) prepare(n uint64) {
	for _, s := range t.sides {
		s.prepare(n)
	}
}

// run gives m the first thread's iterations, and the time until the last has finished.
func (t *threads) run(m *meter, n uint64) error {
	var running, serving sync.WaitGroup
	round, over := context.WithCancel(m.ctx)
	var failure error
	var first sync.Once
	running.Add(len(t.sides))
	for i, s := range t.sides {
		own := m
		if i > 0 {
			own = &meter{ctx: m.ctx}
		}
		serving.Go(func() {
			if err := s.run(own, n); err != nil {
				first.Do(func() { failure = err })
				t.stop(err)
			}
			running.Done()
			s.await(round) // its peer may not have finished
		})
	}
	running.Wait()
	m.lap()
	over()
	serving.Wait()
	return failure
}

func (t *threads) check(n uint64) (err error) {
	for _, s := range t.sides {
		err = errors.Join(err, s.check(n))
	}
	return err
}

func (t *threads) await(ctx context.Context) {
	var serving sync.WaitGroup
	for _, s := range t.sides {
		serving.Go(func() { s.await(ctx) })
	}
	serving.Wait()
}

func (t *threads) close() (err error) {
	t.stop(nil)
	for _, s := range t.sides {
		err = errors.Join(err, s.close())
	}
	return err
}
