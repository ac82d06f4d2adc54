package vfiouser

import (
	"errors"
	"io"
	"math"
	"net"
	"slices"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// Function is the device being served. Its methods are called with it locked.
type Function interface {
	sync.Locker
	// Reset returns the function to its first state, in the given machine. At the
	// end of the connection that is nil.
	Reset(*Machine)
	ReadBAR(offset uint64, b []byte)
	WriteBAR(offset uint64, b []byte)
	// Idle is called when no more requests are waiting.
	Idle()
}

const (
	commandVersion     = 1
	commandDMAMap      = 2
	commandDMAUnmap    = 3
	commandDeviceInfo  = 4
	commandRegionInfo  = 5
	commandIRQInfo     = 7
	commandSetIRQs     = 8
	commandRegionRead  = 9
	commandRegionWrite = 10
	commandReset       = 13
)

// The numbers that VFIO gives a PCI function's regions and kinds of interrupt.
const (
	regionBAR0, regionConfig, regionCount = 0, 7, 9
	irqMSIX, irqCount                     = 2, 5
)

type server struct {
	function Function
	identity Identity
	config   *configSpace
	machine  *Machine
}

var handlers = map[uint16]struct {
	run     func(*server, *message) ([]byte, syscall.Errno)
	minBody int
}{
	commandVersion:     {(*server).version, 4},
	commandDMAMap:      {(*server).mapDMA, 32},
	commandDMAUnmap:    {(*server).unmapDMA, 24},
	commandDeviceInfo:  {(*server).deviceInfo, 0},
	commandRegionInfo:  {(*server).regionInfo, 12},
	commandIRQInfo:     {(*server).irqInfo, 12},
	commandSetIRQs:     {(*server).setIRQs, 20},
	commandRegionRead:  {(*server).readRegion, 16},
	commandRegionWrite: {(*server).writeRegion, 16},
	commandReset:       {(*server).reset, 0},
}

// Serve answers a machine's requests until it disconnects.
func Serve(conn *net.UnixConn, id Identity, f Function) error {
	machine := &Machine{files: map[fileID][]byte{}, vectors: slices.Repeat([]int{-1}, id.Vectors)}
	s, w := &server{function: f, identity: id, config: newConfigSpace(id), machine: machine}, newWire(conn)
	defer w.close()
	defer machine.close()
	s.plugInto(machine)
	defer s.plugInto(nil)
	for {
		m, err := w.next()
		if err == nil {
			body, errno := s.handle(&m, w.in.Buffered() == 0)
			err = w.reply(&m, body, errno)
		}
		switch {
		case errors.Is(err, io.EOF), errors.Is(err, unix.ECONNRESET), errors.Is(err, unix.EPIPE):
			return nil
		case err != nil:
			return err
		}
	}
}

func (s *server) plugInto(m *Machine) {
	s.function.Lock()
	defer s.function.Unlock()
	s.function.Reset(m)
}

func (s *server) handle(m *message, last bool) (body []byte, errno syscall.Errno) {
	s.function.Lock()
	defer s.function.Unlock()
	switch h, known := handlers[m.command]; {
	case !known:
		errno = unix.ENOTSUP
	case len(m.body) < h.minBody:
		errno = unix.EINVAL
	default:
		body, errno = h.run(s, m)
	}
	closeAll(m.fds)
	if last {
		s.function.Idle()
	}
	return body, errno
}

func (s *server) version(m *message) ([]byte, syscall.Errno) {
	if major := le.Uint16(m.body); major != 0 {
		return nil, unix.ENOTSUP
	}
	return append(appendWords(nil, 0), `{"capabilities":{"max_msg_fds":16}}`+"\x00"...), 0
}

func (s *server) mapDMA(m *message) ([]byte, syscall.Errno) {
	if len(m.fds) == 0 { // ROM, which no device needs
		return nil, 0
	}
	return nil, s.machine.mapRange(m.fds[0], le.Uint64(m.body[8:]), le.Uint64(m.body[16:]), le.Uint64(m.body[24:]))
}

func (s *server) unmapDMA(m *message) ([]byte, syscall.Errno) {
	const flagAll = 1 << 1
	if le.Uint32(m.body[4:])&flagAll != 0 {
		s.machine.unmapRanges(0, math.MaxUint64)
	}
	s.machine.unmapRanges(le.Uint64(m.body[8:]), le.Uint64(m.body[16:]))
	return m.body, 0
}

func (s *server) deviceInfo(*message) ([]byte, syscall.Errno) {
	const canReset, isPCI = 1 << 0, 1 << 1
	return appendWords(nil, 16, canReset|isPCI, regionCount, irqCount), 0
}

func (s *server) regionSize(index uint32) uint64 {
	switch index {
	case regionBAR0:
		return s.identity.BARSize
	case regionConfig:
		return configSize
	}
	return 0
}

func (s *server) regionInfo(m *message) ([]byte, syscall.Errno) {
	const readWrite = 3
	index, flags := le.Uint32(m.body[8:]), uint32(0)
	size := s.regionSize(index)
	if size > 0 {
		flags = readWrite
	}
	return le.AppendUint64(le.AppendUint64(appendWords(nil, 32, flags, index, 0), size), 0), 0
}

func (s *server) irqInfo(m *message) ([]byte, syscall.Errno) {
	const usesEventFD = 1
	index := le.Uint32(m.body[8:])
	if index != irqMSIX {
		return appendWords(nil, 16, 0, index, 0), 0
	}
	return appendWords(nil, 16, usesEventFD, index, uint32(s.identity.Vectors)), 0
}

func (s *server) setIRQs(m *message) ([]byte, syscall.Errno) {
	const actionTrigger = 1 << 5
	flags, index := le.Uint32(m.body[4:]), le.Uint32(m.body[8:])
	start, count := int(le.Uint32(m.body[12:])), int(le.Uint32(m.body[16:]))
	switch {
	case index != irqMSIX || flags&actionTrigger == 0:
	case start+count > s.identity.Vectors || len(m.fds) > count:
		return nil, unix.EINVAL
	case count == 0:
		s.machine.setVectors(0, s.identity.Vectors, nil)
	default:
		s.machine.setVectors(start, count, m.fds)
		m.fds = nil
	}
	return nil, 0
}

// access decodes which bytes a read or write is of.
func (s *server) access(m *message) (region uint32, offset, count uint64, ok bool) {
	offset, region, count = le.Uint64(m.body), le.Uint32(m.body[8:]), uint64(le.Uint32(m.body[12:]))
	size := s.regionSize(region)
	return region, offset, count, count > 0 && count < maxMessage && offset <= size && count <= size-offset
}

func (s *server) readRegion(m *message) ([]byte, syscall.Errno) {
	region, offset, count, ok := s.access(m)
	if !ok {
		return nil, unix.EINVAL
	}
	data := make([]byte, count)
	if region == regionConfig {
		copy(data, s.config.bytes[offset:])
	} else {
		s.function.ReadBAR(offset, data)
	}
	return slices.Concat(m.body[:16], data), 0
}

func (s *server) writeRegion(m *message) ([]byte, syscall.Errno) {
	region, offset, count, ok := s.access(m)
	data := m.body[16:]
	switch {
	case !ok || count != uint64(len(data)):
		return nil, unix.EINVAL
	case region == regionConfig:
		s.config.write(offset, data)
	default:
		s.function.WriteBAR(offset, data)
	}
	return m.body[:16], 0
}

func (s *server) reset(*message) ([]byte, syscall.Errno) {
	s.function.Reset(s.machine)
	return nil, 0
}
