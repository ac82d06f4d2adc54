package workload

import (
	"crypto/rand"
	"io"
	"net"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/uct"
)

// sockets does each job with package net and the kernel's own calls.
type sockets struct {
	network, address string
	listener         net.Listener // nil on the client
}

func openSockets(s *side) (_ stack, err error) {
	k := &sockets{network: "tcp", address: net.JoinHostPort(s.Host, "0")}
	if s.Transport == "shm" {
		k.network, k.address = "unix", "@"+rand.Text()
	}
	if s.serves {
		if k.listener, err = net.Listen(k.network, k.address); err != nil {
			return nil, err
		}
		k.address = k.listener.Addr().String()
	}
	address, err := s.control.swap([]byte(k.address))
	k.address = string(address)
	return k, err
}

func (k *sockets) Close() error {
	if k.listener == nil {
		return nil
	}
	return k.listener.Close()
}

// kernelMemory is mapped or locked until release.
type kernelMemory struct {
	goSlice
	release func([]byte) error
}

func (m kernelMemory) Close() error { return m.release(m.goSlice) }

func (*sockets) allocate(size int, _ uct.Access) (memory, error) {
	buf, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_SHARED)
	return kernelMemory{buf, unix.Munmap}, err
}

func (*sockets) register(buf []byte, _ uct.Access) (memory, error) {
	return kernelMemory{buf, unix.Munlock}, unix.Mlock(buf)
}

func (k *sockets) open(memory) (_ channel, err error) {
	c := new(socket)
	if k.listener != nil {
		c.Conn, err = k.listener.Accept()
	} else {
		c.Conn, err = net.Dial(k.network, k.address)
	}
	return c, err
}

// byteStream sends and receives on any net.Conn.
type byteStream struct{ net.Conn }

func (c byteStream) send(buf []byte) error {
	_, err := c.Write(buf)
	return err
}

func (c byteStream) take(buf []byte) error {
	_, err := io.ReadFull(c.Conn, buf)
	return err
}

func (c byteStream) receive(count int, in *slots) (err error) {
	for ; count > 0 && err == nil; count-- {
		buf, _ := in.next()
		if err = c.take(buf); err == nil {
			err = in.read(buf)
		}
	}
	return err
}

// A socket does remote access as requests and replies. Both sides know the
// offsets, so a request or an acknowledgement is one byte.
type socket struct {
	byteStream
	note [1]byte
}

func (c *socket) access(loop Loop, buf []byte, _ int) error {
	request, reply := c.shape(loop, buf)
	if err := c.send(request); err != nil {
		return err
	}
	return c.take(reply)
}

func (c *socket) expose(loop Loop, count int, target *slots) (err error) {
	for ; count > 0 && err == nil; count-- {
		buf, _ := target.next()
		request, reply := c.shape(loop, buf)
		err = c.take(request)
		if err == nil && reply != nil {
			err = c.send(reply)
		}
	}
	return err
}

func (c *socket) shape(loop Loop, buf []byte) (request, reply []byte) {
	switch loop {
	case Put:
		return buf, nil
	case PutFlush:
		return buf, c.note[:]
	case Get:
		return c.note[:], buf
	}
	return buf, buf
}

func (*socket) flush() error { return nil }
