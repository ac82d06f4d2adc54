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
func (m *Mesh) knock(ctx context.Context, address string) (*handshake, error) {
	secret, hosts, err := parseAddress(address)
	if err != nil {
		return nil, err
	}
	race, stop := context.WithCancel(ctx)
	defer stop()
	var (
		knocks sync.WaitGroup
		mu     sync.Mutex
		winner *handshake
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
			case winner == nil && h.rebind(ctx):
				winner = h
				stop()
			default:
				h.close()
			}
		})
	})
	if knocks.Wait(); winner == nil {
		return nil, errors.Join(append(errs, context.Cause(ctx))...)
	}
	return winner, nil
}

func (m *Mesh) knockAt(ctx context.Context, host, secret string) (*handshake, error) {
	h, err := m.node.dialHandshake(ctx, host, note{name: secret, rank: m.rank})
	if err != nil {
		return nil, err
	}
	answer, err := h.ask()
	if err == nil && answer.kind == noteBusy {
		err = errCrossed
	}
	if err != nil {
		h.close()
		return nil, fmt.Errorf("%s: %w", host, err)
	}
	return h, nil
}
