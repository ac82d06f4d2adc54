package ucpnet

import (
	"bytes"
	"encoding/binary"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/shm"
)

// The two ends find each other beside the stream, on a side channel: a unix socket named for
// the port, or the port of the same number in rdma_cm. There the dialer asks, and the
// listener answers yes or no.
//
//	announce:  "I am about to connect from this port." The listener will keep that
//	           connection from its program for a moment.
//	           The dialer makes an ordinary TCP connection.
//	claim:     "Did you get it, with these addresses?" If not, a proxy, NAT or another
//	           listener is in the way, and both ends use what they have as plain TCP.
//	           After a yes the dialer sends its nonce and ucp's handshake through that very
//	           connection. So the side channel cannot redirect anything.
//
// A TCP connection costs more than all the rest, so a unix socket that has been shown to
// lead where TCP does is kept for a moment as a shortcut:
//
//	again:     "Here is another connection, from this port." ucp's handshake follows on the
//	           unix socket.
//
// Over rdma_cm, a dialer that knows nothing of an address first asks only "hello".
type question struct {
	verb     verb
	nonce    nonce
	from, to netip.AddrPort
}

type (
	verb   byte
	answer byte
	// A nonce names one announcement.
	nonce [12]byte
)

const (
	hello verb = iota + 1
	announce
	claim
	withdraw
	again
)

const (
	no answer = iota
	yes
	// yesAndAgain answers a claim, and offers the unix socket as a shortcut.
	yesAndAgain
)

const (
	// magic starts questions and answers. Its last byte is the version.
	magic        = "ucpnet1"
	addressSize  = 18
	questionSize = len(magic) + 1 + len(nonce{}) + 2*addressSize // which fits rdmacm.MaxConnectData
	answerSize   = len(magic) + 1

	// shortcutTime is how long one TCP connection vouches for later ones. It bounds how
	// late a change of routes, firewall rules or DNS takes effect.
	shortcutTime = 100 * time.Millisecond
)

// patience is how long a dialer waits for a listener that is known to be there.
func (c *Config) patience() time.Duration { return 5 * c.discoveryTimeout() }

func (q question) encode() []byte {
	b := append(append(make([]byte, 0, questionSize), magic...), byte(q.verb))
	b = append(b, q.nonce[:]...)
	for _, address := range [...]netip.AddrPort{q.from, q.to} {
		ip := address.Addr().As16()
		b = binary.BigEndian.AppendUint16(append(b, ip[:]...), address.Port())
	}
	return b
}

func parseQuestion(b []byte) (q question, ok bool) {
	if len(b) < questionSize || !bytes.HasPrefix(b, []byte(magic)) {
		return q, false
	}
	b = b[len(magic):]
	q.verb, q.nonce, b = verb(b[0]), nonce(b[1:]), b[1+len(nonce{}):]
	for _, address := range [...]*netip.AddrPort{&q.from, &q.to} {
		*address = netip.AddrPortFrom(netip.AddrFrom16([16]byte(b)).Unmap(), binary.BigEndian.Uint16(b[16:]))
		b = b[addressSize:]
	}
	return q, true
}

func (a answer) encode() []byte { return append([]byte(magic), byte(a)) }

// parseAnswer takes whatever another kind of program says for a no.
func parseAnswer(b []byte) answer {
	if len(b) < answerSize || !bytes.HasPrefix(b, []byte(magic)) || answer(b[len(magic)]) > yesAndAgain {
		return no
	}
	return answer(b[len(magic)])
}

// canonical returns a TCP address as both ends of its connection see it.
func canonical(address net.Addr) netip.AddrPort {
	tcp, _ := address.(*net.TCPAddr)
	return netip.AddrPortFrom(tcp.AddrPort().Addr().Unmap().WithZone(""), tcp.AddrPort().Port())
}

func withPort(address net.Addr, port uint16) net.Addr {
	tcp := *address.(*net.TCPAddr)
	tcp.Port = int(port)
	return &tcp
}

func (c *Config) logger() *slog.Logger {
	if c.Logger == nil {
		return slog.New(slog.DiscardHandler)
	}
	return c.Logger
}

// forUCP leaves out ucp's own tcp, since the kernel's connection is the better fallback.
func (c *Config) forUCP() ucp.Config {
	var transports []uct.Transport
	if !c.NoSharedMemory {
		transports = append(transports, shm.Transport{Directory: c.Directory, AnyUser: c.AnyUser})
	}
	if !c.NoRDMA {
		others := func(t uct.Transport) bool { return t.Capabilities().Medium != uct.Fabric }
		transports = append(transports, slices.DeleteFunc(ucp.DefaultTransports(), others)...)
	}
	return ucp.Config{Transports: transports, Logger: c.Logger}
}
