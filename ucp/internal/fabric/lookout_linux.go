package fabric

import (
	"sync"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/netio/poller"
)

// A lookout watches the sockets of a device's links on one goroutine. One for each link
// would take a quarter of the memory of a quiet connection.
type lookout struct {
	notifier *poller.Notifier

	mu     sync.Mutex
	alarms map[int]func() // by descriptor
}

func newLookout() (o *lookout, err error) {
	o = &lookout{alarms: map[int]func(){}}
	o.notifier, err = poller.NewNotifier(o.soundAlarm)
	if err != nil {
		return nil, err
	}
	return o, nil
}

func (o *lookout) soundAlarm(fd int) {
	o.mu.Lock()
	alarm := o.alarms[fd]
	o.mu.Unlock()
	if alarm != nil {
		alarm()
	}
}

// add has alarm called once fd is readable or has ended. The alarm may be a false one.
func (o *lookout) add(fd int, alarm func()) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	err := o.notifier.Add(fd, unix.EPOLLIN)
	if err == nil {
		o.alarms[fd] = alarm
	}
	return err
}

// remove comes before fd is closed.
func (o *lookout) remove(fd int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	delete(o.alarms, fd)
	_ = o.notifier.Remove(fd) // fails only if add has
}

func (o *lookout) close() error { return o.notifier.Close() }
