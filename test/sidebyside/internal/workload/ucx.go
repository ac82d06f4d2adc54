package workload

import (
	"encoding/binary"
	"errors"
	"net"

	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/ucx"
)

// ucxStack is package ucx at both ends, so that a loop times both its sending and its
// receiving. A worker matches tags for all its connections, so a job has one sender.
type ucxStack struct {
	*side
	worker   *ucx.Worker
	listener *ucx.Listener // nil on the client
	address  string
}

func openUCX(s *side) (stack, error) {
	worker, err := ucx.NewWorker(ucx.Config{Interfaces: []string{s.Device}, NoRDMA: true})
	if err != nil {
		return nil, err
	}
	k := &ucxStack{side: s, worker: worker}
	k.address, err = s.meet(func() (_ net.Listener, err error) {
		k.listener, err = worker.Listen(net.JoinHostPort(s.Host, "0"))
		return k.listener, err
	})
	if err != nil {
		return nil, errors.Join(err, k.Close())
	}
	return k, nil
}

func (k *ucxStack) Close() error { return k.worker.Close() }

func (k *ucxStack) allocate(size int, access uct.Access) (memory, error) {
	return k.worker.Allocate(size, access)
}

func (k *ucxStack) register(buf []byte, access uct.Access) (memory, error) {
	return k.worker.Register(buf, access)
}

// open leaves what it made to the worker's Close if it fails.
func (k *ucxStack) open(local memory) (_ channel, err error) {
	c := &ucxConn{worker: k.worker}
	if k.serves {
		c.Conn, err = k.listener.AcceptConn(background)
	} else {
		c.Conn, err = k.worker.Dial(background, k.address)
	}
	if err != nil || !k.Loop.isOneSided() {
		return c, err
	}
	var key []byte // after the memory's address
	if k.serves {
		exposed := local.(*ucx.Memory)
		key = append(binary.LittleEndian.AppendUint64(nil, exposed.Address()), exposed.Key()...)
	}
	key, err = k.control.swap(key)
	if err == nil && !k.serves {
		c.remote, err = c.Open(binary.LittleEndian.Uint64(key), len(local.Bytes()), key[8:])
	}
	return c, err
}

type ucxConn struct {
	*ucx.Conn
	worker *ucx.Worker
	remote *ucx.Remote
}

func (c *ucxConn) send(buf []byte) error { return c.Send(background, tag, buf) }

func (c *ucxConn) receive(count int, in *slots) error {
	return in.receive(count, func(buf []byte) (int, error) {
		got, err := c.worker.Recv(background, tag, ucx.ExactTag, buf)
		return got.Len, err
	})
}

func (c *ucxConn) access(loop Loop, buf []byte, offset int) error {
	if loop == Get {
		return c.remote.Get(background, buf, int64(offset))
	}
	return c.remote.Put(background, buf, int64(offset))
}

func (c *ucxConn) flush() error                 { return c.Flush(background) }
func (*ucxConn) expose(Loop, int, *slots) error { return nil }
