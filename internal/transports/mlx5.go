package transports

import (
	"sync"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/uct/mlx5"
)

func init() { all = append(all, mlx5.Transport{Hardware: mlx5Hardware}) }

// mlx5Hardware is this machine's cards, and one model adapter for the process.
var mlx5Hardware = mlx5.Hardware{Sim: func() (devx.Driver, error) {
	adapter, err := modelAdapter()
	if err != nil {
		return nil, err
	}
	return adapter.Open()
}}

var modelAdapter = sync.OnceValues(func() (*mlx5sim.Adapter, error) {
	return mlx5sim.NewFabric(mlx5sim.FabricConfig{}).NewAdapter(mlx5sim.Config{})
})
