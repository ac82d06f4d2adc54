package core_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/gouct/gouct/tagmatch"
	"github.com/gouct/gouct/ucp/core"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/shm"
)

func Example() {
	worker, err := core.NewWorker(core.Config{Transports: []uct.Transport{shm.Transport{}}})
	if err != nil {
		log.Fatal(err)
	}
	// The two ends would be in two programs, which trade their offers.
	a, b := worker.NewEndpoint(core.EndpointConfig{}), worker.NewEndpoint(core.EndpointConfig{})
	fromA, errA := a.Offer("shm")
	fromB, errB := b.Offer("shm")

	var sent, received core.Request
	if err := errors.Join(errA, errB, a.Connect(fromB), b.Connect(fromA),
		worker.Recv(7, tagmatch.Exact, make([]byte, 64), &received),
		a.Send(7, []byte("hello"), &sent),
		worker.ProgressUntil(context.Background(), func() bool { return !received.Pending() }),
	); err != nil {
		log.Fatal(err)
	}
	fmt.Println(string(received.Bytes()), received.Sender() == b, worker.Close())
	// Output: hello true <nil>
}
