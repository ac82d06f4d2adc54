package ucp_test

import (
	"context"
	"fmt"
	"log"

	"github.com/gouct/gouct/ucp"
)

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}

func Example() {
	ctx := context.Background()
	listener := must(ucp.Listen("127.0.0.1:0"))
	client := must(ucp.Dial(ctx, listener.Addr().String()))
	server := must(listener.AcceptConn(ctx))

	if err := client.Send(ctx, 42, []byte("hello")); err != nil {
		log.Fatal(err)
	}
	buf := make([]byte, 64)
	got := must(server.Recv(ctx, 0, ucp.AnyTag, buf))
	fmt.Printf("%q with tag %d over %s\n", buf[:got.Len], got.Tag, server.Path().Transport)

	fmt.Println(client.Close(), server.Close(), listener.Close())
	// Output:
	// "hello" with tag 42 over shm
	// <nil> <nil> <nil>
}

func ExampleRemote() {
	ctx := context.Background()
	listener := must(ucp.Listen("127.0.0.1:0"))
	client := must(ucp.Dial(ctx, listener.Addr().String()))
	server := must(listener.AcceptConn(ctx))

	memory := must(server.Allocate(1<<20, ucp.RemoteRead))
	copy(memory.Bytes()[4096:], "one-sided")
	key := must(server.Share(ctx, memory)) // a real server sends this in a message

	remote, buf := must(client.Open(ctx, key)), make([]byte, 9)
	must(remote.ReadAt(buf, 4096))
	fmt.Printf("%s\n", buf)

	fmt.Println(client.Close(), server.Close(), memory.Close(), listener.Close())
	// Output:
	// one-sided
	// <nil> <nil> <nil> <nil>
}
