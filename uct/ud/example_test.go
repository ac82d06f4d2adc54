package ud_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/mlx5"
	"github.com/gouct/gouct/uct/ud"
)

// An interface of ud_mlx5, on the software model, sends itself a message.
func Example() {
	adapter := must(mlx5sim.NewFabric(mlx5sim.FabricConfig{}).NewAdapter(mlx5sim.Config{}))
	transport := mlx5.UD{Hardware: mlx5.Hardware{Sim: adapter.Open}, Config: ud.Config{PeerTimeout: time.Minute}}
	domain, worker := must(transport.Open(mlx5.SimDevice)), must(uct.NewWorker())
	iface := must(domain.OpenInterface(worker, uct.InterfaceConfig{}))

	// The address of an interface is enough: the peer needs no endpoint.
	ep := must(iface.Connect(iface.Address(), uct.EndpointConfig{}))
	err := errors.Join(
		iface.SetHandler(0, func(m uct.Message) { fmt.Printf("%s\n", m.Data[uct.AmHeaderSize:]) }),
		ep.AmShort(0, 0, []byte("hello")),
		ep.Shutdown(context.Background()),
		worker.Close(),
		domain.Close())
	if err != nil {
		log.Fatal(err)
	}
	// Output: hello
}

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}
