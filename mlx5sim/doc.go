// Package mlx5sim is a software ConnectX adapter: its firmware commands and the
// engine that carries out its queues. It lets the real mlx5 driver code run, and
// be tested, on a machine with no RDMA card.
//
// The model is stricter than a card. It refuses a wrong key, protection domain,
// bound, size, state or owner as a card does, and records in
// [Fabric.Violations] what a card would let pass unseen. [Faults] make it as
// slow and unlucky as InfiniBand allows. Its timings say nothing about a card's.
//
// An adapter is used in process through [Adapter.Open], or served to a virtual
// machine as a [PCIFunction], on which Linux's own drivers run.
package mlx5sim
