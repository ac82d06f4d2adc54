// Hello is the counterpart of UCX's example ucp_hello_world, and works with it in
// either role. The server sends its worker address over a plain socket. The client
// answers with its own in a tagged message, and gets a string back.
//
//	hello                # the server
//	hello -n HOST        # the client
package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"strings"

	"github.com/gouct/gouct/ucx"
)

const (
	tag        = 0x1337a880
	maxAddress = 64 << 10
	maxString  = 1 << 30
)

func main() {
	server := flag.String("n", "", "the server's `host`; without it, be the server")
	port := flag.String("p", "13337", "the server's `port`")
	size := flag.Int("s", 16, "the `size` of the string that the server sends")
	local := flag.String("l", "", "the `address` that the server listens at (default all)")
	interfaces := flag.String("d", "", "the network `interfaces` to use, with commas between (default all)")
	flag.Parse()
	log.SetFlags(0)
	if *size < 0 || *size > maxString {
		log.Fatalf("-s takes 0 to %d", maxString)
	}

	worker, err := ucx.NewWorker(ucx.Config{Interfaces: strings.Fields(strings.ReplaceAll(*interfaces, ",", " "))})
	if err != nil {
		log.Fatal(err)
	}
	if *server == "" {
		err = serve(context.Background(), worker, net.JoinHostPort(*local, *port), *size)
	} else {
		err = greet(context.Background(), worker, net.JoinHostPort(*server, *port))
	}
	if err := errors.Join(err, worker.Close()); err != nil {
		log.Fatal(err)
	}
}

func serve(ctx context.Context, worker *ucx.Worker, at string, size int) error {
	listener, err := net.Listen("tcp", at)
	if err != nil {
		return err
	}
	fmt.Println("listening at", listener.Addr())
	socket, err := listener.Accept()
	if err := errors.Join(err, listener.Close()); err != nil {
		return err
	}
	address, err := worker.Address()
	if err != nil {
		return err
	}
	if _, err := socket.Write(withLength(address)); err != nil {
		return err
	}
	client, err := receive(ctx, worker, maxAddress)
	if err != nil {
		return err
	}
	conn, err := worker.Connect(ctx, client)
	if err != nil {
		return err
	}
	text := make([]byte, size) // C wants a zero at its end
	for i := range size - 1 {
		text[i] = 'A' + byte(i%26)
	}
	if err := conn.Send(ctx, tag, withLength(text)); err != nil {
		return err
	}
	return leave(conn, socket)
}

func greet(ctx context.Context, worker *ucx.Worker, at string) error {
	socket, err := net.Dial("tcp", at)
	if err != nil {
		return err
	}
	var length uint64
	if err := binary.Read(socket, binary.LittleEndian, &length); err != nil {
		return err
	}
	server := make([]byte, min(length, maxAddress))
	if _, err := io.ReadFull(socket, server); err != nil {
		return err
	}
	conn, err := worker.Connect(ctx, server)
	if err != nil {
		return err
	}
	address, err := worker.Address()
	if err != nil {
		return err
	}
	if err := conn.Send(ctx, tag, withLength(address)); err != nil {
		return err
	}
	text, err := receive(ctx, worker, maxString)
	if err != nil {
		return err
	}
	fmt.Printf("received over %s: %s\n", conn.Path(), bytes.TrimRight(text, "\x00"))
	return leave(conn, socket)
}

func withLength(b []byte) []byte {
	return append(binary.LittleEndian.AppendUint64(nil, uint64(len(b))), b...)
}

// receive returns what the peer passed to withLength.
func receive(ctx context.Context, worker *ucx.Worker, limit int) ([]byte, error) {
	_, message, err := worker.RecvNew(ctx, tag, ucx.ExactTag, 8+limit)
	return message[min(8, len(message)):], err
}

// leave closes the connection, but only once the peer is done with it too.
func leave(conn *ucx.Conn, socket net.Conn) error {
	if err := conn.Flush(context.Background()); err != nil {
		return err
	}
	word := make([]byte, 4)
	if _, err := socket.Write(word); err != nil {
		return err
	}
	_, err := io.ReadFull(socket, word)
	_ = conn.Close() // all is flushed, and the peer may have exited by now
	return errors.Join(err, socket.Close())
}
