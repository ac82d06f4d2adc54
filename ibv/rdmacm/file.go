package rdmacm

import (
	"errors"
	"fmt"
	"io/fs"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/rdma/uverbs"
)

// Linux takes a command only from a thread that has the very credentials object with
// which the file was opened. Threads share one until a call such as syscall.Setuid
// gives each its own. So one thread opens all files and writes all commands, none of
// which waits for a peer.
var commander struct {
	sync.Mutex
	users int
	calls chan func() // the thread runs while this is open
}

// holdCommander keeps the thread running until release is called, once.
func holdCommander() (calls chan<- func(), release func()) {
	c := &commander
	c.Lock()
	defer c.Unlock()
	c.users++
	if c.users == 1 {
		c.calls = make(chan func())
		go func(calls <-chan func()) {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			for call := range calls {
				call()
			}
		}(c.calls)
	}
	return c.calls, func() {
		c.Lock()
		defer c.Unlock()
		c.users--
		if c.users == 0 {
			close(c.calls)
		}
	}
}

// onCommander runs call on the thread.
func onCommander(call func() error) error {
	calls, release := holdCommander()
	defer release()
	done := make(chan error, 1)
	calls <- func() { done <- call() }
	return <-done
}

// file is an open /dev/infiniband/rdma_cm.
type file struct {
	*uverbs.EventFile
	release func() // of the commander
}

func openFile() (*file, error) {
	_, release := holdCommander()
	f := &file{release: sync.OnceFunc(release)}
	err := onCommander(func() error {
		fd, err := uverbs.OpenNode("/dev/infiniband/rdma_cm")
		if err == nil {
			f.EventFile, err = uverbs.NewEventFile(fd, "rdma_cm")
		}
		return err
	})
	if err == nil {
		return f, nil
	}
	f.release()
	if errors.Is(err, fs.ErrNotExist) {
		err = fmt.Errorf("%w; the module for this node is rdma_ucm", err)
	}
	return nil, err
}

func (f *file) Close() error {
	defer f.release()
	return f.EventFile.Close()
}

// writeCommand writes to the descriptor of a file.
func writeCommand(fd int, command []byte) error {
	return onCommander(func() error {
		_, err := unix.Write(fd, command)
		for errors.Is(err, unix.EINTR) {
			_, err = unix.Write(fd, command)
		}
		if errors.Is(err, unix.EACCES) {
			return fmt.Errorf("%w: the port is privileged, or the process has changed its user or groups since it "+
				"made this listener or connection, which Linux then refuses", err)
		}
		return err
	})
}
