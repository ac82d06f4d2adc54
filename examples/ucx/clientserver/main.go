// Clientserver is the counterpart of UCX's example ucp_client_server, and works with
// it in either role. The client sends a string some times, and the server sends one
// back. Give both sides the same -c, -s and -i.
//
//	clientserver -c tag            # the server
//	clientserver -c tag -a HOST    # the client
package main

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"strings"

	"github.com/gouct/gouct/ucx"
)

const tag, activeID = 0xcafe, 0

// A side sends and receives strings through one of the three APIs.
type side struct {
	api              string
	size, iterations int
	worker           *ucx.Worker
	actives          chan []byte
}

func main() {
	s := side{actives: make(chan []byte)}
	server := flag.String("a", "", "the server's `host`; without it, be the server")
	local := flag.String("l", "", "the `address` that the server listens at (default all)")
	port := flag.String("p", "13337", "the server's `port`")
	flag.StringVar(&s.api, "c", "stream", "the `API`: stream, tag or am")
	flag.IntVar(&s.size, "s", 16, "the `size` of the string")
	flag.IntVar(&s.iterations, "i", 1, "how many `times` the client sends it")
	flag.Parse()
	log.SetFlags(0)
	s.api = strings.ToLower(s.api)
	if s.api != "stream" && s.api != "tag" && s.api != "am" || s.size < 1 {
		log.Fatal("-c takes stream, tag or am, and -s a size above 0")
	}

	var err error
	s.worker, err = ucx.NewWorker(ucx.Config{
		PeerErrorMode: true,
		MaxActive:     s.size,
		Handlers:      map[uint16]ucx.Handler{activeID: func(_ *ucx.Conn, _, data []byte) { s.actives <- bytes.Clone(data) }},
	})
	if err != nil {
		log.Fatal(err)
	}
	if *server == "" {
		err = s.serve(context.Background(), net.JoinHostPort(*local, *port))
	} else {
		err = s.call(context.Background(), net.JoinHostPort(*server, *port))
	}
	if err := errors.Join(err, s.worker.Close()); err != nil {
		log.Fatal(err)
	}
}

// serve serves one client after another.
func (s *side) serve(ctx context.Context, at string) error {
	listener, err := s.worker.Listen(at)
	if err != nil {
		return err
	}
	fmt.Println("listening at", listener.Addr())
	for {
		conn, err := listener.AcceptConn(ctx)
		if err != nil {
			return err
		}
		for i := 0; i < s.iterations && err == nil; i++ {
			err = s.receive(ctx, conn)
		}
		if err == nil {
			err = s.send(ctx, conn)
		}
		if err == nil {
			<-conn.Done()
		} else {
			log.Print(err)
		}
		_ = conn.Close() // the client has left, or has failed
	}
}

func (s *side) call(ctx context.Context, at string) error {
	conn, err := s.worker.Dial(ctx, at)
	if err != nil {
		return err
	}
	for range s.iterations {
		if err := s.send(ctx, conn); err != nil {
			return err
		}
	}
	if err := s.receive(ctx, conn); err != nil {
		return err
	}
	return conn.Close()
}

func (s *side) send(ctx context.Context, conn *ucx.Conn) (err error) {
	text := make([]byte, s.size) // C wants a zero at its end
	for i := range s.size - 1 {
		text[i] = 'A' + byte(i%26)
	}
	switch s.api {
	case "tag":
		return conn.Send(ctx, tag, text)
	case "am":
		return conn.SendActive(ctx, activeID, nil, text)
	}
	_, err = conn.Write(text)
	return err
}

func (s *side) receive(ctx context.Context, conn *ucx.Conn) (err error) {
	// Tagged and active messages belong to the worker, and so outlive a connection.
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		select {
		case <-conn.Done():
			cancel()
		case <-ctx.Done():
		}
	}()
	text := make([]byte, s.size)
	switch s.api {
	case "tag":
		_, err = s.worker.Recv(ctx, tag, ucx.ExactTag, text)
	case "am":
		select {
		case text = <-s.actives:
		case <-ctx.Done():
			err = ctx.Err()
		}
	default:
		_, err = io.ReadFull(conn, text)
	}
	if err != nil {
		return errors.Join(err, conn.Err())
	}
	fmt.Printf("received over %s: %s\n", conn.Path(), bytes.TrimRight(text, "\x00"))
	return nil
}
