// Package ud holds the settings of the datagram transports, ud_mlx5, ud_verbs
// and ud_xdp, which packages mlx5, verbs and xdp open. The three speak one
// reliable protocol, and can talk to each other.
package ud

import "time"

// Config holds the protocol's settings. The zero value is right.
type Config struct {
	// PeerTimeout is how long a peer may leave every probe unanswered before its
	// endpoints fail. Zero means 10 s. A peer that runs but makes no progress
	// still answers; one that is stopped, as by a debugger, does not.
	PeerTimeout time.Duration
	// MaxPeers is the most interfaces that one interface talks to. Zero means
	// 65,536, and the limit is 1,048,576.
	MaxPeers int
}
