package fabric

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
	"unicode"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A transport is what a node knows of the devices of one uct.Transport.
type transport struct {
	uct.Transport
	node  *Node
	named []string // the only devices to use, if any

	last    atomic.Pointer[survey]
	opening sync.Mutex // held to survey the devices or to open one
}

// A survey is the outcome of one look at a transport's devices.
type survey struct {
	usable  []uct.Device
	err     error // why none is
	expires time.Time
}

const (
	// A survey is believed for surveyRest times as long as it took, and at most for
	// maxSurveyAge. So looking costs little, and yet any change is soon noticed.
	surveyRest   = 100
	maxSurveyAge = 250 * time.Millisecond
)

// SplitNames returns the names in one entry of Config.Devices.
func SplitNames(list string) []string {
	return strings.FieldsFunc(list, func(c rune) bool { return c == ',' || unicode.IsSpace(c) })
}

// portOf returns a device's name without the choice of address or mode that may end it.
func portOf(name string) string {
	if i := strings.IndexAny(name, "@/"); i >= 0 {
		name = name[:i]
	}
	return strings.TrimSuffix(strings.ToLower(name), ":1")
}

// candidates returns the devices to try for a peer, best first.
func (t *transport) candidates(peer netip.Addr) ([]uct.Device, error) {
	if len(t.named) == 1 {
		return []uct.Device{{Name: t.named[0]}}, nil
	}
	s := t.last.Load()
	if s == nil || time.Until(s.expires) < 0 {
		s = t.surveyAfter(s)
	}
	if s.err != nil {
		return nil, s.err
	}
	return uct.RankDevices(s.usable, peer), nil
}

// surveyAfter returns a newer survey than old.
func (t *transport) surveyAfter(old *survey) *survey {
	t.opening.Lock()
	defer t.opening.Unlock()
	if s := t.last.Load(); s != old {
		return s
	}
	start := time.Now()
	all, err := t.Devices()
	s := new(survey)
	if len(t.named) > 0 {
		s.usable = describeNamed(t.named, all)
	} else {
		s.usable, s.err = usableOf(all, err)
	}
	s.expires = time.Now().Add(min(surveyRest*time.Since(start), maxSurveyAge))
	t.last.Store(s)
	return s
}

// usableOf returns the devices that may be chosen unasked, or why there are none.
func usableOf(all []uct.Device, listing error) (usable []uct.Device, err error) {
	var reasons []error
	for _, d := range all {
		if d.Unusable != nil {
			reasons = append(reasons, fmt.Errorf("%s: %w", d.Name, d.Unusable))
		} else if !d.Model {
			usable = append(usable, d)
		}
	}
	if len(usable) > 0 {
		return usable, nil
	}
	return nil, cmp.Or(errors.Join(append(reasons, listing)...), errNoDevice)
}

var errNoDevice = fmt.Errorf("%w: this machine has no device for it", ucs.ErrUnreachable)

// describeNamed returns the devices that the user has named, with what a listing says of
// those that are named as it names them. Opening tells whether they are usable.
func describeNamed(names []string, all []uct.Device) (devices []uct.Device) {
	for _, name := range names {
		d := uct.Device{Name: name}
		if i := slices.IndexFunc(all, func(d uct.Device) bool { return d.Unusable == nil && strings.EqualFold(d.Name, name) }); i >= 0 {
			d = all[i]
		}
		devices = append(devices, d)
	}
	return devices
}

var errNoRoom = fmt.Errorf("%w: another device would take too much of the locked memory; raise that with ulimit -l", ucs.ErrUnreachable)

// acquire returns the named device with a user added. If that is not open, or has
// changed since it was opened, it is opened if mayOpen.
func (t *transport) acquire(name string, mayOpen bool) (*device, error) {
	if d := t.node.find(t, name); d != nil {
		err := d.domain.Check()
		if err == nil {
			return d, nil
		}
		changed := errors.Is(err, ucs.ErrDeviceChanged)
		if changed {
			d.stale.Store(true)
		}
		d.release()
		if !changed {
			return nil, err
		}
	}
	t.opening.Lock()
	defer t.opening.Unlock()
	if d := t.node.find(t, name); d != nil {
		return d, nil
	}
	if !mayOpen {
		return nil, errNoRoom
	}
	d, err := openDevice(t, name)
	if err != nil {
		return nil, err
	}
	t.node.add(d)
	return d, nil
}
