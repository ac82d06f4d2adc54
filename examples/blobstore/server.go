package main

import (
	"context"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io/fs"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"

	"github.com/gouct/gouct/ucp"
)

// The server answers two calls.
const (
	// describeCall returns the descriptor of the memory that holds the blobs.
	describeCall = iota
	// locateCall takes a blob's name, and returns its location.
	locateCall
)

type location struct {
	Offset, Size int64
	Checksum     uint32
}

func blobName(i int) string { return "blob-" + strconv.Itoa(i) }

// A server holds the blobs, which its clients read for themselves.
type server struct {
	*ucp.Listener
	memory *ucp.Memory
}

// listen makes up the blobs, and begins to answer calls.
func listen(config ucp.Config, address string) (*server, error) {
	memory, err := ucp.Allocate(numBlobs*blobSize, ucp.RemoteRead)
	if err != nil {
		return nil, err
	}
	index := fill(memory.Bytes())
	config.Calls = map[uint16]ucp.CallHandler{
		describeCall: func(context.Context, *ucp.Conn, []byte, []byte) ([]byte, error) {
			return memory.Descriptor()
		},
		locateCall: func(_ context.Context, _ *ucp.Conn, name, reply []byte) ([]byte, error) {
			where, ok := index[string(name)]
			if !ok {
				return nil, fs.ErrNotExist
			}
			return binary.Append(reply, binary.LittleEndian, where)
		},
	}
	listener, err := config.Listen(address)
	if err != nil {
		return nil, errors.Join(err, memory.Close())
	}
	return &server{listener, memory}, nil
}

// serve returns when ctx has ended, and the listener and all connections are closed.
func (s *server) serve(ctx context.Context) error {
	var clients sync.WaitGroup
	for {
		conn, err := s.AcceptConn(ctx)
		if err != nil {
			break
		}
		clients.Go(func() {
			_ = conn.Wait(ctx) // until the client has gone, or the server is stopping
			_ = conn.Close()
		})
	}
	clients.Wait()
	return errors.Join(s.Close(), s.memory.Close())
}

// fill makes up the blobs, and returns the location of each.
func fill(memory []byte) map[string]location {
	index := map[string]location{}
	for i, blob := range slices.Collect(slices.Chunk(memory, blobSize)) {
		for word := range slices.Chunk(blob, 8) {
			binary.LittleEndian.PutUint64(word, rand.Uint64())
		}
		index[blobName(i)] = location{int64(i * blobSize), blobSize, crc32.ChecksumIEEE(blob)}
	}
	return index
}
