package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucs"
)

// A client fetches one request at a time.
type client struct {
	dialer  ucp.Dialer
	address string
	timeout time.Duration // for a request, with all its retries

	conn    *ucp.Conn
	remotes map[string]*ucp.Remote // that the last lookup named, by descriptor
	reply   []byte

	path                 ucp.Path
	evicted, connections int
}

// A request is some blocks, which lie in its memory in order.
type request struct {
	ids    []uint64
	memory *ucp.Memory
}

// work runs requests for count blocks out of a range of IDs. It has two memories, so that
// each request is fetched while the one before is used. It calls done, if set, after each.
func (c *client) work(ctx context.Context, requests, count, idRange int, done func()) (err error) {
	var pair [2]request
	for i := range pair {
		pair[i].memory, err = ucp.Allocate(count*blockSize, 0)
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, pair[i].memory.Close()) }()
	}
	for i := 0; i <= requests && err == nil; i++ {
		next, previous := &pair[i%2], &pair[(i+1)%2]
		var fetching errgroup.Group
		if i < requests {
			next.ids = next.ids[:0]
			for range count {
				next.ids = append(next.ids, uint64(rand.IntN(idRange)))
			}
			fetching.Go(func() error { return c.fetch(ctx, next) })
		}
		err = errors.Join(previous.use(), fetching.Wait())
		if i > 0 && done != nil {
			done()
		}
	}
	return err
}

// use stands in for decoding: it checks every byte.
func (r *request) use() error {
	want := make([]byte, blockSize)
	for i, id := range r.ids {
		compute(want, id)
		if !bytes.Equal(r.memory.Bytes()[i*blockSize:][:blockSize], want) {
			return fmt.Errorf("block %d has the wrong bytes", id)
		}
	}
	return nil
}

// fetch tries until it has every block. Even when it times out, nothing writes to the
// request's memory once it has returned.
func (c *client) fetch(ctx context.Context, r *request) error {
	ctx, cancel := context.WithTimeout(ctx, c.timeout)
	defer cancel()
	missing := make([]int, len(r.ids))
	for i := range missing {
		missing[i] = i
	}
	for len(missing) > 0 {
		var err error
		missing, err = c.try(ctx, r, missing)
		switch {
		case err == nil:
		case ctx.Err() != nil || c.conn != nil && c.conn.Err() == nil:
			return fmt.Errorf("%d blocks are missing: %w", len(missing), errors.Join(err, ctx.Err()))
		default: // the server has gone, and may come back
			c.disconnect()
			time.Sleep(20 * time.Millisecond)
		}
	}
	return nil
}

// try fetches some of a request's blocks, by their indexes, and returns those still missing.
func (c *client) try(ctx context.Context, r *request, wanted []int) (missing []int, err error) {
	if err := c.connect(ctx); err != nil {
		return wanted, err
	}
	places, slabs, err := c.lookup(ctx, r, wanted)
	if err != nil {
		return wanted, err
	}
	var spans []ucp.Span
	var sent []int
	for i, index := range wanted {
		p := places[i]
		if slabs[p.Slab] == nil {
			missing = append(missing, index)
			continue
		}
		sent = append(sent, index)
		spans = append(spans, ucp.Span{
			Remote: slabs[p.Slab], Offset: int64(p.Offset),
			Memory: r.memory, MemoryOffset: int64(index * blockSize), Len: blockSize,
		})
	}
	c.evicted += len(missing)
	transfer, err := c.conn.StartTransfer(ucp.TransferConfig{Direction: ucp.Get, Spans: spans})
	if err != nil {
		return wanted, err
	}
	if transfer.Wait(ctx) == nil {
		return missing, nil
	}
	for i, index := range sent {
		switch result := transfer.Result(i); {
		case result == nil:
			continue
		case errors.Is(result, ucs.ErrRemoteAccess):
			c.evicted++
		default:
			err = result
		}
		missing = append(missing, index)
	}
	return missing, err
}

// lookup asks where blocks are, and opens their slabs. One that is gone already is nil.
func (c *client) lookup(ctx context.Context, r *request, wanted []int) ([]place, []*ucp.Remote, error) {
	ids := make([]uint64, len(wanted))
	for i, index := range wanted {
		ids[i] = r.ids[index]
	}
	question, err := json.Marshal(ids)
	if err != nil {
		return nil, nil, err
	}
	const perBlock = 128 // more than a place and a descriptor take
	c.reply = append(c.reply[:0], make([]byte, perBlock*(len(ids)+1))...)
	n, err := c.conn.Call(ctx, lookupCall, question, c.reply)
	if err != nil {
		return nil, nil, err
	}
	var d directory
	if err := json.Unmarshal(c.reply[:n], &d); err != nil {
		return nil, nil, err
	}
	for _, p := range d.Places {
		if p.Slab < 0 || p.Slab >= len(d.Slabs) {
			d.Places = nil
		}
	}
	if len(d.Places) != len(ids) {
		return nil, nil, errors.New("the server's directory is malformed")
	}
	slabs, err := c.open(ctx, d.Slabs)
	return d.Places, slabs, err
}

// open costs a round trip for each slab, so it keeps those that the last lookup named too.
func (c *client) open(ctx context.Context, descriptors [][]byte) (slabs []*ucp.Remote, err error) {
	old := c.remotes
	c.remotes = map[string]*ucp.Remote{}
	for _, descriptor := range descriptors {
		remote := old[string(descriptor)]
		delete(old, string(descriptor))
		if remote == nil && err == nil {
			remote, err = c.conn.Open(ctx, descriptor)
		}
		if errors.Is(err, ucs.ErrRemoteAccess) {
			err = nil
		}
		if remote != nil {
			c.remotes[string(descriptor)] = remote
		}
		slabs = append(slabs, remote)
	}
	for _, remote := range old {
		err = errors.Join(err, remote.Close())
	}
	return slabs, err
}

func (c *client) connect(ctx context.Context) (err error) {
	if c.conn != nil {
		return nil
	}
	c.conn, err = c.dialer.Dial(ctx, c.address)
	if err == nil {
		c.path = c.conn.Path()
		c.connections++
	}
	return err
}

// disconnect releases the remotes too.
func (c *client) disconnect() {
	if c.conn != nil {
		_ = c.conn.Close() // it has sent nothing that must arrive
		c.conn, c.remotes = nil, nil
	}
}
