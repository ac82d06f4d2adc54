package vfiouser

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"syscall"

	"golang.org/x/sys/unix"
)

var le = binary.LittleEndian

const (
	headerSize = 16
	maxMessage = 1<<20 + 4096
	maxFDs     = 16

	flagReply   = 0x01
	flagNoReply = 0x10
	flagError   = 0x20
)

type message struct {
	id, command uint16
	flags       uint32
	body        []byte
	fds         []int
}

// socket reads the bytes of a connection, and keeps the descriptors that come
// with them.
type socket struct {
	conn     *net.UnixConn
	control  []byte
	received int64
	passed   []passedFDs
}

// passedFDs belong to the message that holds the byte before position end: the
// kernel ends a read with the data that carried descriptors.
type passedFDs struct {
	end int64
	fds []int
}

func (s *socket) Read(b []byte) (int, error) {
	n, controlLen, _, _, err := s.conn.ReadMsgUnix(b, s.control)
	if err != nil {
		return 0, err
	}
	s.received += int64(n)
	controls, err := unix.ParseSocketControlMessage(s.control[:controlLen])
	for i := range controls {
		if fds, err := unix.ParseUnixRights(&controls[i]); err == nil {
			s.passed = append(s.passed, passedFDs{s.received, fds})
		}
	}
	return n, err
}

// wire reads requests and writes replies.
type wire struct {
	socket
	in       *bufio.Reader
	consumed int64
	buffer   []byte
}

func newWire(conn *net.UnixConn) *wire {
	w := &wire{socket: socket{conn: conn, control: make([]byte, unix.CmsgSpace(4*maxFDs))}, buffer: make([]byte, maxMessage)}
	w.in = bufio.NewReaderSize(&w.socket, 64<<10)
	return w
}

// next returns a request, whose body is valid until the next call.
func (w *wire) next() (m message, err error) {
	header := w.buffer[:headerSize]
	if _, err := io.ReadFull(w.in, header); err != nil {
		return m, err
	}
	size := le.Uint32(header[4:])
	if size < headerSize || size > maxMessage {
		return m, fmt.Errorf("vfio-user: a message of %d bytes", size)
	}
	m = message{id: le.Uint16(header), command: le.Uint16(header[2:]), flags: le.Uint32(header[8:]), body: w.buffer[headerSize:size]}
	if _, err := io.ReadFull(w.in, m.body); err != nil {
		return m, fmt.Errorf("vfio-user: the end of a message is missing: %w", io.ErrUnexpectedEOF)
	}
	w.consumed += int64(size)
	for ; len(w.passed) > 0 && w.passed[0].end <= w.consumed; w.passed = w.passed[1:] {
		m.fds = append(m.fds, w.passed[0].fds...)
	}
	return m, nil
}

func (w *wire) reply(to *message, body []byte, errno syscall.Errno) error {
	if to.flags&flagNoReply != 0 {
		return nil
	}
	flags := uint32(flagReply)
	if errno != 0 {
		flags, body = flags|flagError, nil
	}
	b := le.AppendUint16(le.AppendUint16(nil, to.id), to.command)
	_, err := w.conn.Write(append(appendWords(b, uint32(headerSize+len(body)), flags, uint32(errno)), body...))
	return err
}

func (w *wire) close() {
	for _, p := range w.passed {
		closeAll(p.fds)
	}
}

func appendWords(b []byte, words ...uint32) []byte {
	for _, word := range words {
		b = le.AppendUint32(b, word)
	}
	return b
}

// closeAll closes descriptors that hold nothing to flush. -1 is none.
func closeAll(fds []int) {
	for _, fd := range fds {
		if fd >= 0 {
			_ = unix.Close(fd)
		}
	}
}
