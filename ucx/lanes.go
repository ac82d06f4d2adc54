package ucx

import (
	"fmt"
	"slices"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/ucx/internal/wire"
)

// The sender of a wireup request offers queue pairs. Its receiver connects those that
// it wants, and its reply names them by lane.

func wantsRails(peer wire.Address) bool {
	for _, i := range peer.On(rcTransports...) {
		if len(i.Endpoints) > 0 {
			return true
		}
	}
	return false
}

// offerRails makes queue pairs for a request, on lanes from firstLane on. UCX does
// not check that there are enough, so each card has one for each of the peer's
// devices, and a spare.
func (c *Conn) offerRails(peer wire.Address, firstLane int) (offered []*rail, devices []wire.Device, err error) {
	cards := c.worker.cards
	for _, card := range cards {
		address, transport, reached := card.port.Address, wire.Transport(0), 0
		for _, transport = range rcTransports {
			for d, i := range peer.On(transport) {
				if path, err := card.pathTo(d); err == nil && slices.Equal(i.Address, wire.RCInterface(transport)) {
					address.MTU = min(address.MTU, path.MTU) // UCX takes ours as it is
					reached++
				}
			}
			if reached > 0 {
				break
			}
		}
		if reached == 0 {
			continue
		}
		device := card.device(address, transport)
		for range min(reached+1, (wire.MaxLanes-firstLane)/len(cards)) {
			r, err := c.newRail(card, transport)
			if err != nil {
				return nil, nil, err
			}
			r.lane = uint8(firstLane + len(offered))
			offered = append(offered, r)
			device.Interfaces[0].Endpoints = append(device.Interfaces[0].Endpoints, r.endpoint())
		}
		devices = append(devices, device)
	}
	return offered, devices, nil
}

// keepRails connects the offered queue pairs that a reply names, and closes the rest.
func (c *Conn) keepRails(offered []*rail, reply wire.Address) error {
	for d, i := range reply.On(rcTransports...) {
		for _, e := range i.Endpoints {
			n := slices.IndexFunc(offered, func(r *rail) bool { return r.lane == e.Lane && r.transport == i.Transport })
			if n < 0 {
				return wire.Malformed("a reply names lane %d, which was not offered", e.Lane)
			}
			if err := offered[n].connect(d, e); err != nil {
				return err
			}
			offered = slices.Delete(offered, n, n+1)
		}
	}
	closeRails(offered)
	return nil
}

// answerRails connects a queue pair to each in a request, and describes them for the reply.
func (c *Conn) answerRails(request wire.Address, cards []*card) (devices []wire.Device, err error) {
	if len(cards) == 0 {
		return nil, nil
	}
	for d, i := range request.On(rcTransports...) {
		for _, e := range i.Endpoints {
			if len(c.rails) == wire.MaxLanes {
				return nil, wire.Malformed("a request for more than %d lanes", wire.MaxLanes)
			}
			card, err := c.cardFor(d, cards)
			if err != nil {
				return nil, err
			}
			r, err := c.newRail(card, i.Transport)
			if err != nil {
				return nil, err
			}
			r.lane = e.Lane
			if err := r.connect(d, e); err != nil {
				return nil, err
			}
			address := card.port.Address
			address.MTU = r.mtu
			device := card.device(address, i.Transport)
			device.Interfaces[0].Endpoints = []wire.Endpoint{r.endpoint()}
			devices = append(devices, device)
		}
	}
	return devices, nil
}

// cardFor returns the nearest card that reaches a device, and among those the least used.
func (c *Conn) cardFor(d wire.Device, cards []*card) (best *card, err error) {
	bestScore := 0
	for _, card := range cards {
		if _, err = card.pathTo(d); err != nil {
			continue
		}
		score := card.nearness(d) * wire.MaxLanes
		for _, r := range c.rails {
			if r.card == card {
				score--
			}
		}
		if best == nil || score > bestScore {
			best, bestScore = card, score
		}
	}
	if best == nil {
		return nil, fmt.Errorf("%w: the peer has chosen an RDMA port that we cannot reach; "+
			"narrow its UCX_NET_DEVICES or our Config.Cards: %w", ucs.ErrUnreachable, err)
	}
	return best, nil
}
