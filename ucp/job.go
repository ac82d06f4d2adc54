package ucp

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"

	"github.com/gouct/gouct/pmi"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/tcp"
)

// JobConfig holds the settings of one rank of a Job. The zero value is right.
type JobConfig struct {
	Config
	// Host is the address of this machine to listen on. Empty means all of them,
	// or loopback in a job of one.
	Host string
}

// A Job is one rank of a program that mpiexec or srun has started. Its Mesh has
// a connection to each other rank, made on first use.
type Job struct {
	*Mesh
	launcher *pmi.Client

	// Barriers have a mesh of their own, so that they take no tag from the user
	// and wait behind nothing. The launcher's barrier would not do: it hangs when
	// a rank dies.
	control *Mesh
	turn    chan struct{} // held by the running Barrier
	broken  error
}

// Join joins the job that started this process, with the default settings.
func Join(ctx context.Context) (*Job, error) { return JobConfig{}.Join(ctx) }

// Join joins the job that started this process, and returns when all its ranks
// have. With no launcher it is a job of one. ctx bounds only the joining.
func (c JobConfig) Join(ctx context.Context) (*Job, error) {
	launcher, err := pmi.Connect(ctx)
	if err != nil {
		return nil, fmt.Errorf("ucp: %w", err)
	}
	j := &Job{launcher: launcher, turn: make(chan struct{}, 1)}
	// A rank that failed to open comes to the barrier too, or the others would wait
	// there for ever. They learn of it when they look for its address.
	if err := errors.Join(j.open(ctx, c), launcher.Barrier(ctx)); err != nil {
		return nil, errors.Join(fmt.Errorf("ucp: join as rank %d: %w", j.Rank(), err), j.Close())
	}
	return j, nil
}

func (j *Job) open(ctx context.Context, c JobConfig) (err error) {
	host := strings.Trim(c.Host, "[] \t\r\n")
	if host == "" && j.Size() == 1 {
		host = "127.0.0.1"
	}
	if j.Mesh, err = j.openMesh(ctx, "ucp.mesh", host, c.Config); err != nil {
		return err
	}
	control := Config{TLS: c.TLS, Transports: []uct.Transport{tcp.Transport{}}, Keepalive: c.Keepalive, ConnectTimeout: c.ConnectTimeout, CloseTimeout: c.CloseTimeout}
	j.control, err = j.openMesh(ctx, "ucp.control", host, control)
	return err
}

// openMesh opens a mesh, and publishes its address under key.
func (j *Job) openMesh(ctx context.Context, key, host string, config Config) (*Mesh, error) {
	lookup := func(ctx context.Context, rank int) (string, error) {
		address, err := j.launcher.Get(ctx, rank, key)
		if errors.Is(err, pmi.ErrNotFound) {
			return "", fmt.Errorf("%w: it could not join the job", ucs.ErrPeerFailed)
		}
		return string(address), err
	}
	m, err := NewMesh(net.JoinHostPort(host, "0"), MeshConfig{Config: config, Rank: j.Rank(), Size: j.Size(), Lookup: lookup})
	if err != nil {
		return nil, err
	}
	return m, j.launcher.Put(ctx, key, []byte(m.Address()))
}

// Rank returns this process's number, from 0 to Size-1.
func (j *Job) Rank() int { return j.launcher.Rank() }

// Size returns the number of ranks.
func (j *Job) Size() int { return j.launcher.Size() }

// Barrier returns when every rank has called it. It flushes nothing. If a rank
// dies, closes its Job or gives up on ctx instead, it fails on all the others,
// and so do later calls.
func (j *Job) Barrier(ctx context.Context) error {
	select {
	case j.turn <- struct{}{}:
		defer func() { <-j.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if j.broken != nil {
		return j.broken
	}
	if j.control.ctx.Err() != nil {
		return ErrClosed
	}
	err := j.disseminate(ctx)
	if err != nil {
		j.broken = fmt.Errorf("ucp: %w: an earlier barrier failed: %v", ucs.ErrCanceled, err) //nolint:errorlint // that call's context is not the next one's
		// This passes the failure on to the ranks that wait for this one.
		_ = j.control.Close()
	}
	return err
}

// disseminate tells the rank a doubling distance ahead that all those within
// that distance behind have arrived.
func (j *Job) disseminate(ctx context.Context) error {
	for distance := 1; distance < j.Size(); distance *= 2 {
		ahead, behind := (j.Rank()+distance)%j.Size(), (j.Rank()-distance+j.Size())%j.Size()
		if err := j.control.Conn(ahead).Send(ctx, 0, nil); err != nil {
			return fmt.Errorf("ucp: barrier with rank %d: %w", ahead, err)
		}
		if _, err := j.control.Conn(behind).Recv(ctx, 0, ExactTag, nil); err != nil {
			return fmt.Errorf("ucp: barrier with rank %d: %w", behind, err)
		}
	}
	return nil
}

// Close closes the connections as Conn.Close does, and leaves the job. It does
// not wait for the other ranks: call Barrier first if they may still need this
// one. Closing twice does nothing.
func (j *Job) Close() (err error) {
	if j.Mesh != nil {
		err = j.Mesh.Close()
	}
	if j.control != nil {
		_ = j.control.Close() // what a barrier lost, it has reported
	}
	return errors.Join(err, j.launcher.Close())
}
