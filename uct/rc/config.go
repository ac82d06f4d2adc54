// Package rc holds the settings of the reliable connected transports, rc_mlx5
// and rc_verbs, and of dc_mlx5, which packages mlx5 and verbs open.
//
// Queues are measured in units: 64-byte blocks on mlx5, and work requests on
// verbs.
package rc

// Config sizes an interface. The zero value is right, and locks under 3.5 MiB
// of memory for an interface and, on mlx5, 8 KiB for each endpoint.
type Config struct {
	// SendQueue is the length of each endpoint's send queue, in units, rounded
	// up to a power of two. The default is 128.
	SendQueue int
	// SendCQ is the number of units that all endpoints together may have posted,
	// rounded up to a power of two. The default is 4096.
	SendCQ int
	// SendBuffers is the number of 8 KiB buffers for bcopy operations. The
	// default is 64.
	SendBuffers int
	// ReceiveBuffers is the number of 8 KiB buffers that all endpoints receive
	// into. The default is 255.
	ReceiveBuffers int
	// Window is the number of unhandled active messages that each peer may
	// have. When peers together exceed the receive buffers, their devices wait
	// and retry. The default is half of ReceiveBuffers.
	Window int
	// ReadBytes stops new gets while that many bytes of them are unfinished, so
	// that replies cannot flood the link. The default is 64 MiB.
	ReadBytes int
}
