package main

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"sync"
	"time"

	"github.com/gouct/gouct/ucp"
)

// patience is how long a client waits for its server to come back.
const patience = 30 * time.Second

// A client is one connection, shared by any number of goroutines, that is dialed
// again when it breaks.
type client struct {
	address string

	mu      sync.Mutex
	current *session
	path    ucp.Path
}

// A session lasts as long as one life of the server, as its memory does.
type session struct {
	*ucp.Conn
	memory *ucp.Remote
}

// checkBlobs makes that many reads, from many goroutines.
func (c *client) checkBlobs(ctx context.Context, reads int) error {
	errs := make([]error, readers)
	var wg sync.WaitGroup
	for reader := range readers {
		wg.Go(func() {
			buf := make([]byte, blobSize)
			for i := reader; i < reads && errs[reader] == nil; i += readers {
				_, errs[reader] = c.read(ctx, blobName(i%numBlobs), buf)
			}
		})
	}
	wg.Wait()
	return cmp.Or(errs...)
}

// read reads a blob into buf, on a new connection if the server has restarted.
func (c *client) read(ctx context.Context, name string, buf []byte) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	var broken *session
	for {
		s, err := c.connect(ctx, broken)
		if err == nil {
			var blob []byte
			blob, err = s.read(ctx, name, buf)
			if err == nil || s.Err() == nil {
				return blob, err
			}
			broken = s
		}
		select {
		case <-ctx.Done():
			return nil, err
		case <-time.After(10 * time.Millisecond):
		}
	}
}

func (s *session) read(ctx context.Context, name string, buf []byte) ([]byte, error) {
	var where location
	answer := make([]byte, binary.Size(where))
	n, err := s.Call(ctx, locateCall, []byte(name), answer)
	if err == nil {
		_, err = binary.Decode(answer[:n], binary.LittleEndian, &where)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	if where.Size < 0 || where.Size > int64(len(buf)) {
		return nil, fmt.Errorf("%s has %d bytes, and the buffer %d", name, where.Size, len(buf))
	}
	blob := buf[:where.Size]
	if err := s.memory.Get(ctx, blob, where.Offset); err != nil {
		return nil, err
	}
	if crc32.ChecksumIEEE(blob) != where.Checksum {
		return nil, fmt.Errorf("%s has the wrong checksum", name)
	}
	return blob, nil
}

// connect returns the current session, or a new one if that is the broken one.
func (c *client) connect(ctx context.Context, broken *session) (*session, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.current != nil && c.current != broken {
		return c.current, nil
	}
	_ = c.close() // it is broken already
	conn, err := ucp.Dial(ctx, c.address)
	if err != nil {
		return nil, err
	}
	s := &session{Conn: conn}
	descriptor := make([]byte, 1024)
	n, err := conn.Call(ctx, describeCall, nil, descriptor)
	if err == nil {
		s.memory, err = conn.Open(ctx, descriptor[:n])
	}
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	c.current, c.path = s, conn.Path()
	return s, nil
}

func (c *client) close() error {
	s := c.current
	c.current = nil
	if s == nil {
		return nil
	}
	return s.Close()
}
