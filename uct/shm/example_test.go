//go:build linux

package shm_test

import (
	"context"
	"fmt"
	"log"

	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/shm"
)

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}

// The receiver's address would usually travel to another process.
func Example() {
	domain := must(shm.Transport{}.Open(""))
	worker := must(uct.NewWorker())
	defer func() { _, _ = worker.Close(), domain.Close() }()
	receiver := must(domain.OpenInterface(worker, uct.InterfaceConfig{}))
	sender := must(domain.OpenInterface(worker, uct.InterfaceConfig{}))

	var got string
	must(0, receiver.SetHandler(1, func(m uct.Message) { got = string(m.Data) }))
	ep := must(sender.Connect(receiver.Address(), uct.EndpointConfig{}))
	must(0, ep.AmShortV(1, [][]byte{[]byte("hello")}))
	must(0, worker.ProgressUntil(context.Background(), func() bool { return got != "" }))
	fmt.Println(got)
	// Output: hello
}
