package devx_test

import (
	"fmt"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/mlx5sim"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// A queue pair of a model adapter is made, and connected to itself. On a card, start
// from [devx.OpenKernel] instead.
func Example() {
	adapter := must(mlx5sim.NewFabric(mlx5sim.FabricConfig{}).NewAdapter(mlx5sim.Config{}))
	device := must(devx.Open(must(adapter.Open())))
	defer func() { fmt.Println("closed:", device.Close()) }()

	pd, uar := must(device.AllocPD()), must(device.AllocUAR(devx.BlueFlame))
	cq := must(device.CreateCQ(devx.CQConfig{Entries: 256, UAR: uar}))
	local := must(device.Local(1, devx.PathOptions{}))
	qp := must(pd.CreateRC(devx.QPConfig{Local: local, UAR: uar, SendCQ: cq, RecvCQ: cq, SendBlocks: 50}))

	// A real peer would send its address and QP number.
	err := qp.Connect(devx.Peer{QPN: qp.Number(), Path: must(local.PathTo(local.Address))})
	fmt.Println(err, must(qp.Query()).State, qp.Send.Entries, len(qp.Send.Buf))
	// Output:
	// <nil> ready 64 4096
	// closed: <nil>
}
