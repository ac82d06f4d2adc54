package mlx5_test

import (
	"context"
	"fmt"

	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/mlx5"
)

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

// A put through the real driver, on the software model. With a card, leave Sim
// out and open "mlx5_0:1".
func Example() {
	adapter := must(mlx5sim.NewFabric(mlx5sim.FabricConfig{}).NewAdapter(mlx5sim.Config{}))
	domain := must(mlx5.Transport{Hardware: mlx5.Hardware{Sim: adapter.Open}}.Open("sim"))
	worker := must(uct.NewWorker())
	iface := must(domain.OpenInterface(worker, uct.InterfaceConfig{}))

	// Two processes would exchange the addresses and the key over a socket.
	ep := must(iface.NewEndpoint(uct.EndpointConfig{}))
	peer := must(iface.Connect(ep.Address(), uct.EndpointConfig{}))
	check(ep.Connect(peer.Address()))
	target := make([]byte, 5)
	key := must(domain.UnpackKey(must(must(domain.Register(target, uct.RemoteWrite)).PackKey())))

	var visible ucs.Completion
	check(ep.PutShort([]byte("hello"), key, 0))
	check(ep.Flush(uct.FlushRemote, &visible))
	check(ep.Await(context.Background(), &visible))
	fmt.Println(string(target))

	check(worker.Close())
	check(domain.Close())
	// Output: hello
}

func ExampleDumpWQE() {
	wqe := []byte{
		0, 0, 7, 0x08, 0, 0x12, 0x34, 3, 0, 0, 0, 0x08, 0, 0, 0, 0,
		0, 0, 0, 0, 0, 0, 0x10, 0, 0, 0, 0x22, 0x01, 0, 0, 0, 0,
		0x80, 0, 0, 2, 'h', 'i', 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,
	}
	fmt.Println(mlx5.DumpWQE(wqe, false))
	// Output: WRITE qp 0x1234 index 7 segments 3 signaled [remote 0x1000 key 0x2201] [inline length 2: 6869]
}
