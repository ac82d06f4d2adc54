package device

import (
	"errors"
	"os"
	"sync"
)

// Shared is an exported Region, which each device of this process maps when it first needs to.
type Shared struct {
	file *os.File
	size int

	mu      sync.Mutex
	closed  bool
	regions map[Device]*Region // nil for a device that cannot map it
}

// NewShared takes over the file of a region of size bytes.
func NewShared(file *os.File, size int) *Shared {
	return &Shared{file: file, size: size, regions: map[Device]*Region{}}
}

// AllocateShared returns new memory of a device, and its file, which lasts until Close.
func AllocateShared(d Device, size int) (*Shared, *os.File, error) {
	region, err := d.Allocate(size)
	if err != nil {
		return nil, nil, err
	}
	if region.Export == nil {
		return nil, nil, errors.Join(errors.ErrUnsupported, region.Close())
	}
	file, err := region.Export()
	if err != nil {
		return nil, nil, errors.Join(err, region.Close())
	}
	s := NewShared(file, size)
	s.regions[d] = region
	return s, file, nil
}

// On returns the memory as a device reaches it, or nil if it cannot or the memory is closed.
func (s *Shared) On(d Device) *Region {
	s.mu.Lock()
	defer s.mu.Unlock()
	region, tried := s.regions[d]
	if !tried && !s.closed {
		region, _ = d.Import(s.file, s.size) // callers have a slower way
		s.regions[d] = region
	}
	return region
}

// Close waits for the copies that are under way, and unmaps the memory. Closing twice, or
// closing nil, does nothing.
func (s *Shared) Close() {
	if s == nil {
		return
	}
	s.mu.Lock()
	regions := s.regions
	s.regions, s.closed = nil, true
	s.mu.Unlock()
	// Nothing is lost if these fail, and nobody could do better.
	for _, region := range regions {
		_ = region.Close()
	}
	_ = s.file.Close()
}
