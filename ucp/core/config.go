package core

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// Config holds a worker's settings. Only Transports is needed.
type Config struct {
	// Transports are what endpoints may use. Each is opened on first use. If one
	// has tag offload turned on, its device matches for the worker's Inbox.
	Transports []uct.Transport
	// Interface is passed to each transport.
	Interface uct.InterfaceConfig
	// Window is how many bytes a peer may send that the program has not received yet. It
	// applies separately to tagged messages, active messages and the stream. Zero means 1
	// MiB.
	Window int
	// MaxActive is the longest active message that peers may send. Zero means
	// 16 MiB.
	MaxActive int
	// NoEagerRings disables an optimization on RDMA, in which a peer that sends many short
	// messages writes them directly into a ring buffer that this worker polls.
	NoEagerRings bool
}

const (
	defaultWindow    = 1 << 20
	minWindow        = 4 << 10
	defaultMaxActive = 16 << 20
	maxSetting       = 1 << 30
)

func (c Config) withDefaults() (Config, error) {
	c.Window, c.MaxActive = cmp.Or(c.Window, defaultWindow), cmp.Or(c.MaxActive, defaultMaxActive)
	switch {
	case len(c.Transports) == 0 || slices.Contains(c.Transports, nil):
		return c, fmt.Errorf("%w: a worker needs transports, and none may be nil", ucs.ErrInvalid)
	case c.Window < minWindow || c.Window > maxSetting:
		return c, fmt.Errorf("%w: Window is %d, but must be from %d to %d", ucs.ErrInvalid, c.Window, minWindow, maxSetting)
	case c.MaxActive < 0 || c.MaxActive > maxSetting:
		return c, fmt.Errorf("%w: MaxActive is %d, but must be from 0 to %d", ucs.ErrInvalid, c.MaxActive, maxSetting)
	}
	return c, nil
}

// OnDevice returns a transport that opens the named device, not the best one.
func OnDevice(t uct.Transport, device string) uct.Transport { return onDevice{t, device} }

type onDevice struct {
	uct.Transport
	device string
}

func (t onDevice) Open(device string) (*uct.Domain, error) {
	return t.Transport.Open(cmp.Or(device, t.device))
}

// Devices lists that device alone.
func (t onDevice) Devices() ([]uct.Device, error) {
	if t.device == "" {
		return t.Transport.Devices()
	}
	return []uct.Device{{Name: t.device}}, nil
}
