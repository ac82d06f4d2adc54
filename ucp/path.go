package ucp

import (
	"fmt"
	"strings"

	"github.com/gouct/gouct/uct"
)

// A Path is the transport of a connection, and why it is not a better one.
type Path struct {
	Transport string
	Device    uct.Device
	Rejected  []Rejection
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
