// Package mlx5hw reads and writes the queues of an mlx5 device: it is the one
// encoder of work queue entries (WQEs) and the one parser of completion queue
// entries (CQEs), and it rings the doorbells. It sees only memory, so the same
// code serves DEVX queues, kernel-created queues and the model.
//
// It keeps no credits and checks no limits: callers make sure that an entry
// fits. Everything that the device reads is big-endian. The hottest methods are
// kept small enough to inline.
package mlx5hw

// A Ring is a queue's memory. It has the fields of devx.Ring, and converts from
// it.
type Ring struct {
	// Buf holds Entries entries, a power of two, of Stride bytes each.
	Buf     []byte
	Entries int
	Stride  int
	// Record is the queue's doorbell record.
	Record []byte
	// Start is the counter of the first entry.
	Start uint32
}
