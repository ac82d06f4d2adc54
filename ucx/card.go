package ucx

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/gouct/gouct/ibv"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/ucx/internal/wire"
)

// A card is one port of an RDMA device. Peers know it as a memory domain.
type card struct {
	name      string
	domain    uint8
	context   *ibv.Context
	port      *ibv.Port
	bandwidth float64
	pd        *ibv.PD
	sink      ibv.SGE // takes the credit grants with which UCX flushes some devices
}

// maxCards keeps domain numbers within what old releases allow.
const maxCards = 15

func openCards(config *Config) (cards []*card, err error) {
	if config.NoRDMA {
		return nil, nil
	}
	names, named := config.Cards, len(config.Cards) > 0
	if len(names) > maxCards {
		return nil, &ucs.LimitError{What: "the length of Config.Cards", Need: len(names), Limit: maxCards}
	}
	if !named {
		names = allPorts()
	}
	for _, name := range names {
		c, err := openCard(strings.TrimSpace(name), config.Port)
		switch {
		case err != nil && named:
			return nil, errors.Join(fmt.Errorf("opening %s: %w", name, err), closeCards(cards))
		case err != nil:
			config.Logger.Info("ucx: an RDMA port is not used", "port", name, "error", err)
		default:
			c.domain = tcpDomain + 1 + uint8(len(cards))
			cards = append(cards, c)
		}
		if len(cards) == maxCards {
			break
		}
	}
	return cards, nil
}

func allPorts() (names []string) {
	devices, _ := ibv.Devices() // a machine without RDMA has none
	for _, d := range devices {
		ports := 1 // opening it will say what is wrong
		if context, err := ibv.Open(d.Name); err == nil {
			ports = context.Attr().Ports
			_ = context.Close()
		}
		for n := range ports {
			names = append(names, fmt.Sprintf("%s:%d", d.Name, n+1))
		}
	}
	return names
}

func openCard(name string, options ibv.PortOptions) (*card, error) {
	device, suffix, hasPort := strings.Cut(name, ":")
	number, err := strconv.ParseUint(suffix, 10, 8)
	if hasPort && err != nil {
		return nil, fmt.Errorf("%w: a card is named as mlx5_0 or mlx5_0:1", ucs.ErrInvalid)
	}
	c := new(card)
	if c.context, err = ibv.Open(device); err != nil {
		return nil, err
	}
	if err := c.prepare(uint8(number), options); err != nil {
		return nil, errors.Join(err, c.context.Close())
	}
	return c, nil
}

func (c *card) prepare(number uint8, options ibv.PortOptions) (err error) {
	if c.port, err = c.context.Port(number, options); err != nil {
		return err
	}
	attr, err := c.context.QueryPort(c.port.Port)
	if err != nil {
		return err
	}
	c.name, c.bandwidth = fmt.Sprintf("%s:%d", c.context.Name(), c.port.Port), attr.Gbps*1e9/8
	if c.pd, err = c.context.AllocPD(); err != nil {
		return err
	}
	sink := make([]byte, 64)
	mr, err := c.pd.Register(sink, ibv.LocalWrite)
	if err == nil {
		c.sink = mr.SGE(sink)
	}
	return err
}

func closeCards(cards []*card) (err error) {
	for _, c := range cards {
		err = errors.Join(err, c.context.Close())
	}
	return err
}

// rcTransports differ only in how they send messages, which we never do on RC. So any
// card can stand for either.
var rcTransports = []wire.Transport{wire.RCMlx5, wire.RCVerbs}

// device describes the card to a peer, as a port with an address.
func (c *card) device(address ibv.PortAddress, transports ...wire.Transport) wire.Device {
	d := wire.Device{Domain: c.domain, Address: wire.RDMAPort(address)}
	for _, t := range transports {
		d.Interfaces = append(d.Interfaces, wire.Interface{Transport: t, MaxFrame: longFrame, Bandwidth: c.bandwidth, Address: wire.RCInterface(t)})
	}
	return d
}

// pathTo returns the path to a device of the peer's.
func (c *card) pathTo(d wire.Device) (ibv.Path, error) {
	address, err := wire.ParseRDMAPort(d.Address)
	if err != nil {
		return ibv.Path{}, err
	}
	address.ReadDepth = c.port.Address.ReadDepth
	return c.port.PathTo(address)
}

// nearness ranks the cards that reach a device: on RoCE, one of its subnet comes first.
func (c *card) nearness(d wire.Device) int {
	const subnetBits = 24
	address, _ := wire.ParseRDMAPort(d.Address) // pathTo has checked it
	return min(sharedBits(c.port.Address.GID.IP(), address.GID.IP()), subnetBits)
}

// cardNear returns the one card, if any, for a client that has reached us at ip.
func (w *Worker) cardNear(ip netip.Addr) []*card {
	i := max(slices.IndexFunc(w.cards, func(c *card) bool { return c.port.Address.GID.IP() == ip }), 0)
	return w.cards[i:min(i+1, len(w.cards))]
}
