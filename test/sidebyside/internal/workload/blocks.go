package workload

import (
	"bufio"
	"io"
	"net"

	"github.com/gouct/gouct/ucp"
)

// Blocks is how many an operation of GetBlocks or PutBlocks moves. It is a prime, so that
// any stride visits them all.
const Blocks = 61

// A blockChannel is a channel that can move scattered blocks at once.
type blockChannel interface {
	// moveBlocks is one side's part, and on the client returns once they have arrived.
	moveBlocks(loop Loop, serves bool, blocks []ucp.Span) error
}

func (s *side) moveBlocks(l *lane, count int) error {
	const stride = 23
	blocks := make([]ucp.Span, Blocks)
	for range count {
		for i := range blocks {
			buf, offset := l.in.next()
			blocks[i*stride%Blocks] = ucp.Span{Buf: buf, Offset: int64(offset)}
		}
		if err := l.channel.(blockChannel).moveBlocks(s.Loop, s.serves, blocks); err != nil {
			return err
		}
		for i := 0; i < Blocks && s.Loop == GetBlocks && !s.serves; i++ {
			if err := l.in.read(blocks[i].Buf); err != nil {
				return err
			}
		}
	}
	return nil
}

func (c *tagged) moveBlocks(loop Loop, serves bool, blocks []ucp.Span) error {
	if serves {
		return nil
	}
	config := ucp.TransferConfig{Direction: ucp.Get, Remote: c.remote, Spans: blocks}
	if loop == PutBlocks {
		config.Direction = ucp.Put
	}
	transfer, err := c.StartTransfer(config)
	if err != nil {
		return err
	}
	return transfer.Wait(background)
}

// moveBlocks writes them with one writev, and reads short ones through a buffer.
func (c *socket) moveBlocks(loop Loop, serves bool, blocks []ucp.Span) error {
	if c.buffered == nil {
		c.buffered = bufio.NewReaderSize(c.Conn, 32<<10)
	}
	request, reply := []ucp.Span{{Buf: c.note[:]}}, blocks
	if loop == PutBlocks {
		request, reply = reply, request
	}
	first, second := c.gather, c.scatter
	if serves {
		first, second = second, first
	}
	if err := first(request); err != nil {
		return err
	}
	return second(reply)
}

func (c *socket) gather(blocks []ucp.Span) error {
	list := make(net.Buffers, len(blocks))
	for i, b := range blocks {
		list[i] = b.Buf
	}
	_, err := list.WriteTo(c.Conn)
	return err
}

func (c *socket) scatter(blocks []ucp.Span) error {
	for _, b := range blocks {
		if _, err := io.ReadFull(c.buffered, b.Buf); err != nil {
			return err
		}
	}
	return nil
}
