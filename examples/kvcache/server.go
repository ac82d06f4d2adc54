package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"

	"github.com/gouct/gouct/ucp"
)

// slabBlocks blocks share a Memory. Closing that is what evicts them: a client that still
// has their places then gets an error, and never the bytes of other blocks.
const slabBlocks = 256

type slab struct {
	memory     *ucp.Memory
	descriptor []byte
	ids        []uint64
}

type entry struct {
	slab   *slab
	offset int
}

type server struct {
	listener *ucp.Listener
	maxSlabs int

	mu     sync.Mutex
	slabs  []*slab // oldest first
	blocks map[uint64]entry
	closed bool
}

func listen(config ucp.Config, address string, capacity int) (s *server, err error) {
	s = &server{maxSlabs: capacity / slabBlocks, blocks: map[uint64]entry{}}
	config.Calls = map[uint16]ucp.CallHandler{lookupCall: s.lookup}
	s.listener, err = config.Listen(address)
	return s, err
}

// serve returns when ctx has ended, and all is closed.
func (s *server) serve(ctx context.Context) error {
	ctx, stop := context.WithCancel(ctx)
	var conns sync.WaitGroup
	conn, err := s.listener.AcceptConn(ctx)
	for ; err == nil; conn, err = s.listener.AcceptConn(ctx) {
		c := conn
		conns.Go(func() {
			// A client may leave in any way.
			_ = c.Wait(ctx)
			_ = c.Close()
		})
	}
	if ctx.Err() != nil {
		err = nil
	}
	stop()
	conns.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.closed = true; len(s.slabs) > 0; {
		err = errors.Join(err, s.evict())
	}
	return errors.Join(err, s.listener.Close())
}

func (s *server) lookup(_ context.Context, _ *ucp.Conn, request, _ []byte) ([]byte, error) {
	var ids []uint64
	if err := json.Unmarshal(request, &ids); err != nil {
		return nil, err
	}
	if limit := (s.maxSlabs - 1) * slabBlocks; len(ids) > limit {
		return nil, fmt.Errorf("the cache can keep %d blocks for one request, not %d", limit, len(ids))
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return nil, errors.New("the server is stopping")
	}
	var d directory
	numbers := map[*slab]int{}
	for _, id := range ids {
		e, err := s.find(id)
		if err != nil {
			return nil, err
		}
		if _, listed := numbers[e.slab]; !listed {
			numbers[e.slab], d.Slabs = len(d.Slabs), append(d.Slabs, e.slab.descriptor)
		}
		d.Places = append(d.Places, place{numbers[e.slab], e.offset})
	}
	return json.Marshal(d)
}

// find computes a block that is not in the cache.
func (s *server) find(id uint64) (entry, error) {
	if e, ok := s.blocks[id]; ok {
		return e, nil
	}
	if len(s.slabs) == 0 || len(s.slabs[len(s.slabs)-1].ids) == slabBlocks {
		if err := s.addSlab(); err != nil {
			return entry{}, err
		}
	}
	newest := s.slabs[len(s.slabs)-1]
	e := entry{newest, len(newest.ids) * blockSize}
	compute(newest.memory.Bytes()[e.offset:][:blockSize], id)
	s.blocks[id], newest.ids = e, append(newest.ids, id)
	return e, nil
}

func (s *server) addSlab() error {
	if len(s.slabs) == s.maxSlabs {
		if err := s.evict(); err != nil {
			return err
		}
	}
	memory, err := ucp.Allocate(slabBlocks*blockSize, ucp.RemoteRead)
	if err != nil {
		return err
	}
	descriptor, err := memory.Descriptor()
	if err != nil {
		return errors.Join(err, memory.Close())
	}
	s.slabs = append(s.slabs, &slab{memory: memory, descriptor: descriptor})
	return nil
}

// evict drops the oldest slab. It neither asks nor waits for the clients that are reading it.
func (s *server) evict() error {
	oldest := s.slabs[0]
	s.slabs = s.slabs[1:]
	for _, id := range oldest.ids {
		delete(s.blocks, id)
	}
	return oldest.memory.Close()
}
