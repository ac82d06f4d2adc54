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

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A transport is what a node knows of the devices of one uct.Transport.
type transport struct {
	uct.Transport
	node  *Node
	named string // the only device to use, if not empty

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

// candidates returns the names of the devices to try for a peer, best first.
func (t *transport) candidates(_ netip.Addr) ([]string, error) {
	s := t.last.Load()
	if s == nil || time.Until(s.expires) < 0 {
		s = t.surveyAfter(s)
	}
	var names []string
	for _, d := range s.usable {
		names = append(names, d.Name)
	}
	return names, s.err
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
	t.node.markStale(t, func(d *device) bool { return d.differsFrom(all) })
	s := new(survey)
	if t.named != "" {
		s.usable = []uct.Device{{Name: t.named}}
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

// differsFrom reports whether a listing shows that the device is no longer what it was
// when it was opened. Its description holds its address, and where that is in its table.
func (d *device) differsFrom(listing []uct.Device) bool {
	opened := d.domain.Device()
	i := slices.IndexFunc(listing, func(now uct.Device) bool { return strings.EqualFold(now.Name, opened.Name) })
	if i < 0 {
		return true
	}
	now := listing[i]
	address := func(d uct.Device) string { return strings.SplitN(d.Description, ";", 2)[0] }
	return now.Unusable != nil || now.Description != "" && address(now) != address(opened)
}

// acquire returns the named device, which it opens if need be, with a user added.
func (t *transport) acquire(name string) (*device, error) {
	if d, err := t.node.find(t, name); d != nil || err != nil {
		return d, err
	}
	t.opening.Lock()
	defer t.opening.Unlock()
	if d, err := t.node.find(t, name); d != nil || err != nil {
		return d, err
	}
	d, err := openDevice(t, name)
	if err != nil {
		return nil, err
	}
	t.node.add(d)
	return d, nil
}
