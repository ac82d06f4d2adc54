package core_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/ucp/core"
	"github.com/gouct/gouct/ucp/internal/testbed"
	"github.com/gouct/gouct/uct"
)

// truncated registers a mapped file with a worker, and then empties the file.
func (p *pair) truncated(w *core.Worker, size int) []byte {
	path := filepath.Join(p.TempDir(), "file")
	require.NoError(p, os.WriteFile(path, make([]byte, size), 0o600))
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	require.NoError(p, err)
	mapped, err := unix.Mmap(int(file.Fd()), 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	require.NoError(p, err)
	p.Cleanup(func() { require.NoError(p, unix.Munmap(mapped)) })
	_, err = w.Register(mapped, 0)
	require.NoError(p, err)
	require.NoError(p, file.Truncate(0))
	require.NoError(p, file.Close())
	return mapped
}

// outcome returns the error of an operation, whether it comes at once or later.
func (p *pair) outcome(operation func(*core.Request) error) error {
	r := new(core.Request)
	if err := operation(r); err != nil {
		return err
	}
	return p.wait(r)
}

func TestABufferInATruncatedFileFailsItsOperation(t *testing.T) {
	operations := map[string]func(p *pair, size int) error{
		"send": func(p *pair, size int) error {
			p.recv(1, exact, make([]byte, size))
			return p.outcome(func(r *core.Request) error { return p.a.Send(1, p.truncated(p.wa, size), r) })
		},
		"write": func(p *pair, size int) error {
			return p.outcome(func(r *core.Request) error { return p.a.Write(p.truncated(p.wa, size), r) })
		},
		"put": func(p *pair, size int) error {
			remote := p.open(p.allocate(p.wb, size, uct.RemoteAll))
			return p.outcome(func(r *core.Request) error { return remote.Put(p.truncated(p.wa, size), 0, r) })
		},
		"get": func(p *pair, size int) error {
			remote := p.open(p.allocate(p.wb, size, uct.RemoteAll))
			return p.outcome(func(r *core.Request) error { return remote.Get(p.truncated(p.wa, size), 0, r) })
		},
		"early receive": func(p *pair, size int) error {
			r := p.recv(1, exact, p.truncated(p.wb, size))
			p.send(1, make([]byte, size))
			return p.wait(r)
		},
		"late receive": func(p *pair, size int) error {
			p.send(1, make([]byte, size))
			p.arrived(1)
			return p.wait(p.recv(1, exact, p.truncated(p.wb, size)))
		},
		"early read": func(p *pair, size int) error {
			read := p.post(func(r *core.Request) error { return p.b.Read(p.truncated(p.wb, size), r) })
			p.post(func(r *core.Request) error { return p.a.Write(make([]byte, size), r) })
			return p.wait(read)
		},
		"late read": func(p *pair, size int) error {
			p.post(func(r *core.Request) error { return p.a.Write(make([]byte, size), r) })
			p.roundTrip()
			return p.outcome(func(r *core.Request) error { return p.b.Read(p.truncated(p.wb, size), r) })
		},
	}
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		for name, operation := range operations {
			for _, size := range []int{8, 3000, 50_000, 400_000} {
				require.Error(t, operation(newPair(t, bed, core.Config{}), size), "%s of %d bytes", name, size)
			}
		}
	}, "shm", "tcp")
}
