package nixl

import (
	"context"
	"fmt"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/ucx"
)

// NIXL's names for the directions.
const (
	Read  = ucx.Get
	Write = ucx.Put
)

// A Span is one piece of a transfer: a local buffer, and the address of the corresponding
// bytes at the peer, which must lie within one of the peer's regions. The local buffer
// need not be registered, but on RDMA it moves faster if it is.
type Span struct {
	Buf     []byte
	Address uint64

	// Memory, if set, names the local bytes in place of Buf: Len of them, from MemoryOffset.
	// Bytes on a GPU can be named only so.
	Memory       *ucx.Memory
	MemoryOffset int64
	Len          int
}

// TransferConfig describes a transfer.
type TransferConfig struct {
	Direction ucx.Direction
	Spans     []Span
	// Notification, unless it is nil, reaches the peer once all the data has been read,
	// or is visible there.
	Notification []byte
}

// NewTransfer prepares a transfer without starting it. ctx bounds only the connecting.
func (p *Peer) NewTransfer(ctx context.Context, config TransferConfig) (*ucx.Transfer, error) {
	transfer := ucx.TransferConfig{Direction: config.Direction}
	if config.Notification != nil {
		data, err := p.agent.notification(config.Notification)
		if err != nil {
			return nil, err
		}
		transfer.Notification = &ucx.Notification{ID: notificationID, Data: data}
	}
	conn, err := p.Conn(ctx)
	if err != nil {
		return nil, err
	}
	index, opened := p.index(), map[*region]*ucx.Remote{}
	transfer.Spans = make([]ucx.Span, len(config.Spans))
	for i, s := range config.Spans {
		size := len(s.Buf) + max(s.Len, 0)
		r := index.find(s.Address, size)
		if r == nil {
			return nil, fmt.Errorf("%w: span %d, of %d bytes at %#x, is in no region of agent %q", ucs.ErrInvalid, i, size, s.Address, p.name)
		}
		if opened[r] == nil {
			if opened[r], err = conn.Open(r.Address, r.Len, r.key); err != nil {
				return nil, err
			}
		}
		transfer.Spans[i] = ucx.Span{
			Buf: s.Buf, Memory: s.Memory, MemoryOffset: s.MemoryOffset, Len: s.Len,
			Offset: int64(s.Address - r.Address), Remote: opened[r],
		}
	}
	return conn.NewTransfer(transfer)
}

// StartTransfer is NewTransfer and Start.
func (p *Peer) StartTransfer(ctx context.Context, config TransferConfig) (*ucx.Transfer, error) {
	t, err := p.NewTransfer(ctx, config)
	if err != nil {
		return nil, err
	}
	return t, t.Start()
}

// Notify sends the peer a notification by itself.
func (p *Peer) Notify(ctx context.Context, message []byte) error {
	data, err := p.agent.notification(message)
	if err != nil {
		return err
	}
	conn, err := p.Conn(ctx)
	if err != nil {
		return err
	}
	return conn.SendActive(ctx, notificationID, nil, data)
}

func (a *Agent) notification(message []byte) ([]byte, error) {
	if len(message) > MaxNotification {
		return nil, &ucs.LimitError{What: "the length of a notification", Need: len(message), Limit: MaxNotification}
	}
	return Notification{a.name, message}.bytes(), nil
}
