package ucp

import (
	"errors"
	"fmt"
	"strings"

	"github.com/gouct/gouct/ucp/internal/fabric"
	"github.com/gouct/gouct/uct"
)

// A Path describes the transport of a connection, and why no faster one was used.
type Path struct {
	Transport string
	Device    uct.Device
	Rejected  []Rejection
	// Rails are this side's devices that have carried its transfers, or have been tried.
	Rails []Rail
	// Fallback is why part of the traffic takes a slower way than it should, or nil: some
	// Memory could not be registered, or the device has failed and TCP stands in for it.
	Fallback error
}

// A Rail is one of the devices or network interfaces over which transfers are spread.
type Rail struct {
	Device string
	// Err is why the rail is down, or nil.
	Err error
	// Bytes is how much this side has read and written over it.
	Bytes uint64
}

func (s *session) currentPath() Path {
	p := s.path
	if s.rails == nil {
		return p
	}
	rails, refusal := s.rails.Status()
	for _, r := range rails {
		p.Rails = append(p.Rails, Rail(r))
	}
	if refusal != nil {
		p.Fallback = fmt.Errorf("some memory is served by its owner's CPU: %w", refusal)
	}
	if l, ok := s.link.(*fabric.Link); ok && l.Detoured() != nil {
		p.Fallback = errors.Join(fmt.Errorf("messages go over TCP: %w", l.Detoured()), p.Fallback)
	}
	return p
}

// A Rejection is why a transport was passed over.
type Rejection struct {
	Transport string
	Err       error
}

func (p Path) String() string {
	if p.Transport == "" {
		return "not connected"
	}
	chosen := p.Transport + "/" + p.Device.Name
	if p.Device.Model {
		chosen += ", a software model"
	}
	for _, r := range p.Rails {
		if r.Err != nil {
			chosen += fmt.Sprintf("; rail %s is down: %v", r.Device, r.Err)
		} else if len(p.Rails) > 1 {
			chosen += "; rail " + r.Device
		}
	}
	if p.Fallback != nil {
		chosen += "; " + strings.ReplaceAll(p.Fallback.Error(), "\n", "; ")
	}
	if len(p.Rejected) == 0 {
		return chosen
	}
	return fmt.Sprintf("%s (%v)", chosen, rejections(p.Rejected))
}

// rejections is an error that matches the reason against each transport.
type rejections []Rejection

func (all rejections) Unwrap() (reasons []error) {
	for _, r := range all {
		reasons = append(reasons, r.Err)
	}
	return reasons
}

func (all rejections) Error() string {
	var reasons []string
	for _, r := range all {
		reasons = append(reasons, fmt.Sprintf("not %s: %v", r.Transport, r.Err))
	}
	return strings.Join(reasons, "; ")
}
