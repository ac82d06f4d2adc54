package uct_test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/self"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

// loopback returns an endpoint that is connected to its own interface, and the
// function that closes everything.
func loopback() (*uct.Endpoint, func()) {
	domain, worker := must(self.Transport{}.Open("")), must(uct.NewWorker())
	iface := must(domain.OpenInterface(worker, uct.InterfaceConfig{}))
	return must(iface.Connect(iface.Address(), uct.EndpointConfig{})), func() { check(errors.Join(worker.Close(), domain.Close())) }
}

// Two endpoints exchange addresses, and one sends an active message. With any
// other transport the two sides can be different programs.
func Example() {
	domain, worker := must(self.Transport{}.Open("")), must(uct.NewWorker())
	defer func() { check(errors.Join(worker.Close(), domain.Close())) }()
	server := must(domain.OpenInterface(worker, uct.InterfaceConfig{}))
	client := must(domain.OpenInterface(worker, uct.InterfaceConfig{}))

	const greeting uct.AmID = 1
	greeted := false
	check(server.SetHandler(greeting, func(m uct.Message) {
		fmt.Println(binary.LittleEndian.Uint64(m.Data), string(m.Data[uct.AmHeaderSize:]))
		greeted = true
	}))

	toClient, toServer := must(server.NewEndpoint(uct.EndpointConfig{})), must(client.NewEndpoint(uct.EndpointConfig{}))
	check(toClient.Connect(toServer.Address()))
	check(toServer.Connect(toClient.Address()))

	check(retry(worker, func() error { return toServer.AmShort(greeting, 42, []byte("hello")) }))
	check(worker.ProgressUntil(context.Background(), func() bool { return greeted }))
	// Output: 42 hello
}

// retry posts until there are resources. Any operation may lack them.
func retry(worker *uct.Worker, post func() error) (err error) {
	check(worker.ProgressUntil(context.Background(), func() bool {
		err = post()
		return !errors.Is(err, ucs.ErrNoResource)
	}))
	return err
}

// Only a remote flush says that a put is visible at its target.
func ExampleEndpoint_PutZcopy() {
	ep, closeAll := loopback()
	defer closeAll()
	domain, worker := ep.Interface().Domain(), ep.Interface().Worker()

	target := must(domain.Register([]byte("....., world"), uct.RemoteWrite))
	key := must(domain.UnpackKey(must(target.PackKey()))) // the packed key travels to the initiator
	source := must(domain.Register([]byte("hello"), 0))

	var flushed ucs.Completion
	check(retry(worker, func() error { return ep.PutZcopy(source.Bytes(), source, key, 0, nil) }))
	check(ep.Flush(uct.FlushRemote, &flushed))
	check(ep.Await(context.Background(), &flushed))
	fmt.Println(string(target.Bytes()))
	// Output: hello, world
}

func ExampleEndpoint_AtomicFetch64() {
	ep, closeAll := loopback()
	defer closeAll()
	domain, worker := ep.Interface().Domain(), ep.Interface().Worker()
	counter := must(domain.Allocate(8, uct.RemoteAtomic))
	key := must(domain.UnpackKey(must(counter.PackKey())))

	var ticket uint64
	var done ucs.Completion
	for range 3 {
		check(retry(worker, func() error { return ep.AtomicFetch64(uct.AtomicAdd, 10, key, 0, &ticket, &done) }))
		check(ep.Await(context.Background(), &done))
		fmt.Println(ticket)
	}
	// Output:
	// 0
	// 10
	// 20
}

// A request sends more than the transport can hold, as resources come back.
func ExampleEndpoint_Enqueue() {
	ep, closeAll := loopback()
	defer closeAll()
	const total = 100_000
	var sent, received uint64
	check(ep.Interface().SetHandler(1, func(uct.Message) { received++ }))

	check(ep.Enqueue(&uct.Request{
		Run: func() uct.Outcome {
			for ; sent < total; sent++ {
				if errors.Is(ep.AmShort(1, sent, nil), ucs.ErrNoResource) {
					return uct.Blocked
				}
			}
			return uct.Finished
		},
		Dropped: check,
	}))
	check(ep.Interface().Worker().ProgressUntil(context.Background(), func() bool { return received == total }))
	fmt.Println(received)
	// Output: 100000
}

func ExampleMessage_Keep() {
	ep, closeAll := loopback()
	defer closeAll()
	worker := ep.Interface().Worker()
	var inbox []uct.Kept
	check(ep.Interface().SetHandler(1, func(m uct.Message) { inbox = append(inbox, m.Keep()) }))

	check(retry(worker, func() error {
		_, err := ep.AmBcopy(1, 64, func(dst []byte) int { return len(fmt.Appendf(dst[:0], "packed in %s", "place")) })
		return err
	}))
	check(worker.ProgressUntil(context.Background(), func() bool { return len(inbox) > 0 }))
	fmt.Println(string(inbox[0].Data))
	inbox[0].Release()
	// Output: packed in place
}
