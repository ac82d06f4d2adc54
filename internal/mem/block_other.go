//go:build !linux

package mem

// Allocate fails, as Map does.
func Allocate(int) (*Block, error) { return nil, errNotLinux }

// AllocateShared fails, as Map does.
func AllocateShared(int, bool) (*Block, error) { return nil, errNotLinux }

// NewSegment fails, as Map does.
func NewSegment(string, int, bool) (*Block, error) { return nil, errNotLinux }

// MapPeer fails, as Map does.
func MapPeer(int, int, bool) (*Block, error) { return nil, errNotLinux }

// CloseFD does nothing.
func (*Block) CloseFD() {}

// Close does nothing.
func (*Block) Close() error { return nil }
