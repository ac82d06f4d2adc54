package tcp

import (
	"fmt"
	"net/netip"

	"github.com/gouct/gouct/ucs"
)

// Advertise describes a port of the caller's own that listens on every address of
// this machine, for a peer's Routes.
func Advertise(port uint16) ([]byte, error) {
	own, err := ownAddresses()
	advert := address{stack: networkStack()}
	for _, a := range fitting(own) {
		advert.candidates = append(advert.candidates, candidate{netip.AddrPortFrom(a.prefix.Addr(), port), a.class})
	}
	return advert.pack(), err
}

// Routes returns the places of an advertised port that are worth dialing from
// here, best first, as the transport would choose them.
func Routes(advert []byte) ([]netip.AddrPort, error) {
	peer, err := parseAddress(advert)
	if err != nil {
		return nil, err
	}
	own, err := ownAddresses()
	if err != nil {
		return nil, err
	}
	routes := site{stack: networkStack(), own: own}.routes(peer)
	if len(routes) == 0 {
		return nil, fmt.Errorf("%w: it is on another host, and has no address that is not this one's too", ucs.ErrUnreachable)
	}
	return routes, nil
}

func ownAddresses() ([]localAddress, error) {
	all, err := Transport{}.netDevices()
	if err != nil {
		return nil, err
	}
	return all[0].addresses, nil
}
