//go:build !linux

package link

import "net"

// Over returns the link that runs over conn, and owns it.
func Over(conn net.Conn) Socket { return newPortable(conn) }
