package mlx5sim

import (
	"errors"
	"fmt"
	"net/netip"
)

// SetLink plugs a port's cable in or pulls it out, and raises the port's event.
func (a *Adapter) SetLink(number int, up bool) error {
	return a.changePort(number, func(p *port) error {
		p.down = !up
		return nil
	})
}

// SetAddresses replaces the IP addresses of a RoCE port, and raises the port's
// event. As in Linux, an address that stays keeps its GID indices, a new one takes
// the first that are free, and the link-local GIDs remain.
func (a *Adapter) SetAddresses(number int, addresses ...netip.Prefix) error {
	const most = gidTableSize/2 - 1
	return a.changePort(number, func(p *port) error {
		if !a.cfg.RoCE || len(addresses) > most {
			return fmt.Errorf("mlx5sim: only a RoCE port has IP addresses, and at most %d", most)
		}
		for _, address := range addresses {
			if !address.IsValid() || address.Addr().IsUnspecified() {
				return fmt.Errorf("mlx5sim: a port cannot have the address %v", address)
			}
		}
		p.setAddresses(addresses)
		return nil
	})
}

var errMachinesPorts = errors.New("mlx5sim: only an adapter in this process can be changed while it runs")

func (a *Adapter) changePort(number int, change func(*port) error) error {
	a.fabric.lock()
	defer a.fabric.unlock()
	p := a.portNumbered(number)
	switch {
	case a.host.trapsDoorbells():
		return errMachinesPorts
	case p == nil:
		return fmt.Errorf("mlx5sim: the adapter has no port %d", number)
	}
	if err := change(p); err != nil {
		return err
	}
	a.host.raise(event{kind: eventPortChange})
	a.fabric.nudge()
	return nil
}

// Unplug removes the adapter for good, as Linux does a card that is reset or
// pulled: its event channels end, and its contexts refuse all but destruction.
func (a *Adapter) Unplug() error {
	a.fabric.lock()
	defer a.fabric.unlock()
	host, inProcess := a.host.(*process)
	if !inProcess {
		return errMachinesPorts
	}
	a.unplugged = true
	for _, p := range a.ports {
		p.down = true
	}
	clear(host.subscriptions)
	host.dropChannels(func(*channel) bool { return true })
	return nil
}
