package ucp

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"

	"github.com/gouct/gouct/internal/netio/stagger"
	"github.com/gouct/gouct/internal/netio/unpaced"
	"github.com/gouct/gouct/ucp/internal/wire"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct/tcp"
)

// A member's address is its secret, "@" and its place: hosts and ports between
// commas or, if it listens everywhere, "*" and what tcp.Advertise says.

var errNotAnAddress = fmt.Errorf("%w: Lookup returned something that is not a Mesh's address", ucs.ErrInvalid)

func placeOf(socket *net.TCPAddr) (string, error) {
	if !socket.IP.IsUnspecified() {
		return socket.String(), nil
	}
	advert, err := tcp.Advertise(uint16(socket.Port))
	return "*" + base64.RawURLEncoding.EncodeToString(advert), err
}

// parseAddress returns a member's secret, and its hosts and ports, best first.
func parseAddress(address string) (secret string, hosts []string, err error) {
	secret, place, found := strings.Cut(address, "@")
	if !found {
		return "", nil, errNotAnAddress
	}
	encoded, everywhere := strings.CutPrefix(place, "*")
	if !everywhere {
		return secret, strings.Split(place, ","), nil
	}
	advert, err := base64.RawURLEncoding.DecodeString(encoded)
	if err != nil {
		return "", nil, errNotAnAddress
	}
	routes, err := tcp.Routes(advert)
	for _, route := range routes {
		hosts = append(hosts, route.String())
	}
	return secret, hosts, err
}

// knock returns the handshake that the member at an address has let in. Any of its
// hosts may be unreachable, or somebody else.
func (m *Mesh) knock(ctx context.Context, address string) (*dialing, error) {
	secret, hosts, err := parseAddress(address)
	if err != nil {
		return nil, err
	}
	race, stop := context.WithCancel(ctx)
	defer stop()
	var (
		knocks sync.WaitGroup
		mu     sync.Mutex
		winner *dialing
		errs   []error
	)
	stagger.Start(race, hosts, func(host string, over func()) {
		knocks.Go(func() {
			defer over()
			h, err := m.knockAt(race, host, secret)
			mu.Lock()
			defer mu.Unlock()
			switch {
			case err != nil:
				errs = append(errs, err)
			case winner == nil:
				winner = h
				h.bind(ctx)
				stop()
			default:
				h.close()
			}
		})
	})
	knocks.Wait()
	if winner == nil {
		return nil, errors.Join(append(errs, context.Cause(ctx))...)
	}
	return winner, nil
}

func (m *Mesh) knockAt(ctx context.Context, host, secret string) (*dialing, error) {
	conn, err := unpaced.Dial(ctx, host)
	if err != nil {
		return nil, err
	}
	h := m.node.newDialing(ctx, conn, host)
	err = h.introduce(wire.Introduction{Rank: uint32(m.rank), Secret: secret})
	if err == nil {
		_, err = h.receive()
	}
	if err != nil {
		h.close()
		return nil, fmt.Errorf("%s: %w", host, err)
	}
	return h, nil
}
