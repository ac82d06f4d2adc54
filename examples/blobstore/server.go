package main

import (
	"context"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"

	"github.com/gouct/gouct/ucp"
)

// The server first sends the key of its memory, under keyTag. Each request is a
// blob's name, under a tag of the client's choice, and its answer has that tag: a
// location, or nothing if there is no such blob.
const (
	keyTag  = 0
	maxName = 256
)

type location struct {
	Offset, Size int64
	Checksum     uint32
}

func blobName(i int) string { return "blob-" + strconv.Itoa(i) }

// serve serves until ctx ends, and then closes the listener and all connections.
func serve(ctx context.Context, listener *ucp.Listener) error {
	memory, err := listener.Allocate(numBlobs*blobSize, ucp.RemoteRead)
	if err != nil {
		return errors.Join(err, listener.Close())
	}
	index := fill(memory.Bytes())
	var clients sync.WaitGroup
	for {
		conn, err := listener.AcceptConn(ctx)
		if err != nil {
			break
		}
		clients.Go(func() {
			_ = answer(ctx, conn, memory, index) // the client has gone, or the server is stopping
			_ = conn.Close()
		})
	}
	clients.Wait()
	return errors.Join(listener.Close(), memory.Close())
}

// fill makes up the blobs, and returns the answer to each name.
func fill(memory []byte) map[string][]byte {
	index := map[string][]byte{}
	for i, blob := range slices.Collect(slices.Chunk(memory, blobSize)) {
		for word := range slices.Chunk(blob, 8) {
			binary.LittleEndian.PutUint64(word, rand.Uint64())
		}
		where := location{int64(i * blobSize), blobSize, crc32.ChecksumIEEE(blob)}
		index[blobName(i)], _ = binary.Append(nil, binary.LittleEndian, where) // it has a fixed size
	}
	return index
}

func answer(ctx context.Context, conn *ucp.Conn, memory *ucp.Memory, index map[string][]byte) error {
	key, err := conn.Share(ctx, memory)
	if err == nil {
		err = conn.Send(ctx, keyTag, key)
	}
	for name := make([]byte, maxName); err == nil; {
		var request ucp.Received
		if request, err = conn.Recv(ctx, 0, ucp.AnyTag, name); err == nil {
			err = conn.Send(ctx, request.Tag, index[string(name[:request.Len])])
		}
	}
	return err
}
