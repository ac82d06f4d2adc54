package workload

import (
	"bufio"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/test/internal/bench"
	"github.com/gouct/gouct/ucpnet"
	"github.com/gouct/gouct/uct"
)

// sockets does each job with package net and the kernel's own calls, or with ucpnet in
// the place of net.
type sockets struct {
	listener net.Listener // nil on the client
	dial     func() (net.Conn, error)
}

func openSockets(s *side) (_ stack, err error) {
	network, address, listen, dial := "tcp", net.JoinHostPort(s.Host, "0"), net.Listen, net.Dial
	switch {
	case s.API == UCPNet:
		listen = ucpnet.Config{NoSharedMemory: s.Transport != "shm", NoRDMA: true}.Listen
		dial = func(network, address string) (net.Conn, error) { return dialUCPNet(network, address, s.Transport) }
	case s.TLS:
		config := bench.TLSConfig()
		listen = func(network, address string) (net.Listener, error) { return tls.Listen(network, address, config) }
		dial = func(network, address string) (net.Conn, error) { return tls.Dial(network, address, config) }
	case s.Transport == "shm":
		network, address = "unix", "@"+rand.Text()
	}
	k := &sockets{dial: func() (net.Conn, error) { return dial(network, address) }}
	address, err = s.meet(func() (_ net.Listener, err error) {
		k.listener, err = listen(network, address)
		return k.listener, err
	})
	return k, err
}

func dialUCPNet(network, address, transport string) (net.Conn, error) {
	conn, err := ucpnet.Dial(network, address)
	if _, plain := conn.(*net.TCPConn); err == nil && plain != (transport == "tcp") {
		return nil, errors.Join(fmt.Errorf("the connection is over %v, not %s", ucpnet.Path(conn), transport), conn.Close())
	}
	return conn, err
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
		c.Conn, err = k.dial()
	}
	if secure, ok := c.Conn.(*tls.Conn); ok && err == nil {
		err = secure.Handshake() // which the client's Dial waits for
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

func (c byteStream) receive(count int, in *slots) error {
	return in.receive(count, func(buf []byte) (int, error) { return io.ReadFull(c.Conn, buf) })
}

// A socket does remote access as requests and replies. Both sides know the
// offsets, so a request or an acknowledgement is one byte.
type socket struct {
	byteStream
	note     [1]byte
	buffered *bufio.Reader // for blocks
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
