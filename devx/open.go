package devx

import (
	"errors"
	"fmt"
)

// Mode chooses who makes a kernel device's queues. The data path is the same
// either way.
type Mode uint8

const (
	// Auto uses DEVX if each of its steps works, and otherwise verbs.
	Auto Mode = iota
	// ForceDEVX makes the first refused step an error.
	ForceDEVX
	// ForceVerbs has the kernel make the queues. Masked atomics, tag matching
	// and cyclic SRQs are then missing.
	ForceVerbs
)

// DeviceInfo is an mlx5 device that the kernel knows.
type DeviceInfo struct {
	Name string // such as "mlx5_0"
	Err  error  // why it cannot be opened, if that is known already
}

var errVerbsChosen = errors.New("devx: verbs were asked for")

// Fallback returns why the kernel makes the device's queues, or nil if DEVX
// does.
func (d *Device) Fallback() error { return d.fallback }

// opener makes a driver for a device, with or without DEVX.
type opener func(devx bool) (Driver, error)

func (open opener) inMode(mode Mode) (*Device, error) {
	reason := errVerbsChosen
	switch mode {
	case Auto, ForceDEVX:
		d, err := open.device(true)
		if err == nil {
			err = d.rehearse()
			if err == nil {
				return d, nil
			}
			_ = d.Close() // the context is gone whatever this says, and err is the cause
		}
		reason = err
		if mode == ForceDEVX {
			return nil, err
		}
	case ForceVerbs:
	default:
		return nil, invalid("unknown mode %d", mode)
	}
	d, err := open.device(false)
	if err != nil {
		return nil, err
	}
	d.fallback = reason
	return d, nil
}

func (open opener) device(devx bool) (*Device, error) {
	driver, err := open(devx)
	if err != nil && devx {
		return nil, stepError("open DEVX context", err)
	} else if err != nil {
		return nil, err
	}
	return Open(driver)
}

// rehearse makes one of everything that a transport needs. A context that opens
// proves little: hypervisors, old firmware and security policies each refuse
// some later step, and by then it is too late to fall back.
func (d *Device) rehearse() error {
	if d.caps.MaxSRQEntries == 0 {
		return fmt.Errorf("devx: the firmware has no RMPs: %w", errors.ErrUnsupported)
	}
	local, reachesItself := d.rehearsalPort()
	cfg := QPConfig{Local: local, SendBlocks: 1}
	var (
		pd     *PD
		qp     *QP
		events *Events
	)
	steps := []func() error{
		func() (err error) { pd, err = d.AllocPD(); return err },
		func() (err error) { cfg.UAR, err = d.AllocUAR(BlueFlame); return err },
		func() (err error) { events, err = d.OpenEvents(); return err },
		func() (err error) { cfg.SendCQ, err = d.CreateCQ(CQConfig{Entries: 2, UAR: cfg.UAR}); return err },
		func() (err error) {
			cfg.RecvCQ, err = d.CreateCQ(CQConfig{Entries: 2, EntrySize: 128, UAR: cfg.UAR})
			return err
		},
		func() error { return events.SubscribeCQ(cfg.SendCQ, EventCompletion, 0) },
		func() error { return events.SubscribeCQ(cfg.SendCQ, EventCQError, 0) },
		func() error { return pd.rehearseDatagrams(cfg) },
		func() (err error) { cfg.SRQ, err = pd.CreateRMP(SRQConfig{Entries: 2}); return err },
		func() (err error) { cfg.ScatterRecv = d.caps.ScatterToCQE; qp, err = pd.CreateRC(cfg); return err },
		func() error { return events.SubscribeQP(qp, EventLastWQE, 0) },
		func() error {
			if !reachesItself {
				return nil
			}
			return qp.do(qp.connectToItself)
		},
		d.destroyObjects,
	}
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

// rehearsalPort returns the first port that is active, or else a stand-in on which
// QPs can be made but not connected.
func (d *Device) rehearsalPort() (local *Local, active bool) {
	for num := 1; num <= d.caps.Ports; num++ {
		if local, err := d.Local(num, PathOptions{}); err == nil {
			return local, true
		}
	}
	return &Local{Port: 1}, false
}

func (pd *PD) rehearseDatagrams(cfg QPConfig) error {
	if !pd.dev.caps.UD {
		return nil
	}
	cfg.RecvEntries = 1
	_, err := pd.CreateUD(cfg, 0)
	return err
}
