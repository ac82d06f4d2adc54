// Mesh has every rank of a job exchange checked data with every other. It exits
// with status 1 if a byte is wrong or a rank is lost.
//
//	mpiexec -n 16 mesh
//	srun --mpi=pmi2 -n 16 mesh
package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"sync"

	"github.com/gouct/gouct/ucp"
)

// The message with tag i has sizes[i] bytes.
var sizes = []int{8, 3000, 200_000}

func main() {
	if err := run(context.Background()); err != nil {
		fmt.Fprintln(os.Stderr, "mesh:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context) error {
	job, err := ucp.Join(ctx)
	if err != nil {
		return err
	}
	if err = exchange(ctx, job); err == nil {
		err = job.Barrier(ctx)
	}
	if err != nil {
		return errors.Join(fmt.Errorf("rank %d: %w", job.Rank(), err), job.Close())
	}
	transports := map[string]bool{}
	for _, peer := range peers(job) {
		transports[job.Conn(peer).Path().Transport] = true
	}
	fmt.Printf("rank %d checked %d peers over %v\n", job.Rank(), job.Size()-1, slices.Sorted(maps.Keys(transports)))
	return job.Close()
}

func peers(job *ucp.Job) (ranks []int) {
	for i := 1; i < job.Size(); i++ {
		ranks = append(ranks, (job.Rank()+i)%job.Size())
	}
	return ranks
}

// exchange sends and receives with all peers at once, and returns the first error.
func exchange(ctx context.Context, job *ucp.Job) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	var group sync.WaitGroup
	for _, peer := range peers(job) {
		for _, half := range []func(context.Context, *ucp.Job, int) error{send, receive} {
			group.Go(func() {
				if err := half(ctx, job, peer); err != nil {
					fail(fmt.Errorf("with rank %d: %w", peer, err))
				}
			})
		}
	}
	group.Wait()
	return context.Cause(ctx)
}

func send(ctx context.Context, job *ucp.Job, to int) error {
	for tag := range sizes {
		if err := job.Conn(to).Send(ctx, uint64(tag), message(job.Rank(), to, tag)); err != nil {
			return err
		}
	}
	return nil
}

func receive(ctx context.Context, job *ucp.Job, from int) error {
	for tag, size := range sizes {
		buf := make([]byte, size)
		got, err := job.Conn(from).Recv(ctx, uint64(tag), ucp.ExactTag, buf)
		if err != nil {
			return err
		}
		if !bytes.Equal(buf[:got.Len], message(from, job.Rank(), tag)) {
			return fmt.Errorf("message %d has wrong bytes", tag)
		}
	}
	return nil
}

// message returns bytes that no other sender, receiver or tag has.
func message(from, to, tag int) []byte {
	var seed [32]byte
	for i, n := range []int{from, to, tag} {
		binary.LittleEndian.PutUint64(seed[8*i:], uint64(n))
	}
	data := make([]byte, sizes[tag])
	_, _ = rand.NewChaCha8(seed).Read(data) // never fails
	return data
}
