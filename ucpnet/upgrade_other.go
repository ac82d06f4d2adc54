//go:build !linux

package ucpnet

import (
	"context"
	"net"

	"github.com/gouct/gouct/ucp"
)

// Other systems have no faster path, so every connection stays on TCP.
type (
	upgradingListener struct{}
	upgradingDialer   struct{}
)

func (*upgradingListener) start(*Listener, Config) {}
func (*upgradingListener) hold(*net.TCPConn) bool  { return false }
func (*upgradingListener) stop()                   {}
func (*upgradingListener) totals() ucp.Totals      { return new(ucp.Upgrader).Totals() }
func (*upgradingDialer) totals() ucp.Totals        { return new(ucp.Upgrader).Totals() }

func (d *Dialer) dialTCP(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := d.Dialer.DialContext(ctx, network, address)
	if err == nil {
		d.plain.record(conn, plainPeer)
	}
	return conn, err
}
