package nixl

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/gouct/gouct/internal/netio/accept"
	"github.com/gouct/gouct/ucx"
	"github.com/gouct/gouct/ucx/internal/wire"
)

// Agents can exchange metadata on a TCP socket. Each message is a length and a command,
// which may have an argument (NIXL's src/core/nixl_listener.cpp).
const (
	loadCommand       = "NIXLCOMM:LOAD" // this metadata
	sendCommand       = "NIXLCOMM:SEND" // yours
	invalidateCommand = "NIXLCOMM:INVL" // the metadata of this name

	maxMessage = 64 << 20
	// A listener serves this many sockets, and reads this many messages, at a time.
	// NIXL keeps its sockets open.
	maxSockets, maxMessages = 4096, 8
	messageTimeout          = 20 * time.Second
)

func writeMessage(w io.Writer, command string, argument []byte) error {
	_, err := w.Write(append(append(le.AppendUint64(nil, uint64(len(command)+len(argument))), command...), argument...))
	return err
}

func readLength(r io.Reader) (int64, error) {
	var b [8]byte
	if _, err := io.ReadFull(r, b[:]); err != nil {
		return 0, err
	}
	length := le.Uint64(b[:])
	if length < uint64(len(loadCommand)) || length > maxMessage {
		return 0, wire.Malformed("a message of %d bytes on NIXL's socket, where %d is the most", length, maxMessage)
	}
	return int64(length), nil
}

// readBody takes memory only as the bytes arrive.
func readBody(r io.Reader, length int64) (command string, argument []byte, err error) {
	var body bytes.Buffer
	if _, err := io.CopyN(&body, r, length); err != nil {
		return "", nil, err
	}
	return string(body.Next(len(loadCommand))), body.Bytes(), nil
}

// Listen serves NIXL's metadata socket at a TCP address until the agent closes, and
// returns the address that it bound. Whoever reaches it can fetch the agent's
// metadata, and so use all its registered memory, and can add and remove peers.
func (a *Agent) Listen(address string) (net.Addr, error) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.ctx.Err() != nil {
		return nil, errors.Join(ucx.ErrClosed, listener.Close())
	}
	sockets, reading := &accept.Limit{Max: maxSockets}, make(chan struct{}, maxMessages)
	a.running.Go(func() {
		sockets.Serve(a.ctx, listener, &a.running, func(socket net.Conn) error {
			defer context.AfterFunc(a.ctx, func() { _ = socket.Close() })()
			return a.serve(socket, reading)
		}, func(peer net.Addr, err error) { a.warn("nixl: cut a metadata socket off", "peer", peer, "error", err) })
	})
	return listener.Addr(), nil
}

func (a *Agent) serve(socket net.Conn, reading chan struct{}) error {
	for {
		length, err := readLength(socket)
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		const short = 64 << 10 // such a message never waits behind a slow sender's
		if length > short {
			reading <- struct{}{}
		}
		err = a.obey(socket, length)
		if length > short {
			<-reading
		}
		if err != nil {
			return err
		}
	}
}

func (a *Agent) obey(socket net.Conn, length int64) error {
	if err := socket.SetDeadline(time.Now().Add(messageTimeout)); err != nil {
		return err
	}
	command, argument, err := readBody(socket, length)
	switch {
	case err != nil:
	case command == loadCommand:
		_, err = a.AddPeer(argument)
	case command == sendCommand:
		err = a.writeMetadata(socket)
	case command == invalidateCommand:
		a.RemovePeer(string(argument))
	default:
		err = wire.Malformed("command %q", command)
	}
	return errors.Join(err, socket.SetDeadline(time.Time{}))
}

func (a *Agent) writeMetadata(socket net.Conn) error {
	metadata, err := a.Metadata()
	if err != nil {
		return err
	}
	return writeMessage(socket, loadCommand, metadata)
}

// call runs one exchange with the agent that listens at an address.
func call(ctx context.Context, address string, exchange func(net.Conn) error) error {
	socket, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return err
	}
	defer func() { _ = socket.Close() }()
	defer context.AfterFunc(ctx, func() { _ = socket.Close() })()
	if err := exchange(socket); err != nil {
		return fmt.Errorf("the agent at %s: %w", address, cmp.Or(ctx.Err(), err))
	}
	return nil
}

// FetchPeer loads the metadata of the agent that listens at a TCP address.
func (a *Agent) FetchPeer(ctx context.Context, address string) (p *Peer, err error) {
	err = call(ctx, address, func(socket net.Conn) error {
		if err := writeMessage(socket, sendCommand, nil); err != nil {
			return err
		}
		length, err := readLength(socket)
		if err != nil {
			return err
		}
		command, metadata, err := readBody(socket, length)
		if err != nil {
			return err
		} else if command != loadCommand {
			return wire.Malformed("command %q", command)
		}
		p, err = a.AddPeer(metadata)
		return err
	})
	return p, err
}

// SendMetadata gives our metadata to the agent that listens at a TCP address. That
// agent loads it a moment later, and sends no answer.
func (a *Agent) SendMetadata(ctx context.Context, address string) error {
	return call(ctx, address, a.writeMetadata)
}

// InvalidateMetadata tells the agent that listens at a TCP address to forget ours.
func (a *Agent) InvalidateMetadata(ctx context.Context, address string) error {
	return call(ctx, address, func(socket net.Conn) error { return writeMessage(socket, invalidateCommand, []byte(a.name)) })
}
