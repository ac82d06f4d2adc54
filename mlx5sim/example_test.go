package mlx5sim_test

import (
	"fmt"
	"log"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/mlx5sim"
)

// A test makes the firmware refuse a command, and checks that nothing leaks.
func Example() {
	fabric := mlx5sim.NewFabric(mlx5sim.FabricConfig{Stepped: true})
	adapter, err := fabric.NewAdapter(mlx5sim.Config{RoCE: true, MTU: 1024})
	if err != nil {
		log.Fatal(err)
	}
	driver, err := adapter.Open()
	if err != nil {
		log.Fatal(err)
	}
	device, err := devx.Open(driver)
	if err != nil {
		log.Fatal(err)
	}

	happened := adapter.Fail(mlx5sim.Failure{Call: "ALLOC_PD", After: 1})
	for range 3 {
		_, err := device.AllocPD()
		fmt.Println("refused:", err != nil)
	}
	fmt.Println(happened(), adapter.Objects().PDs)

	fmt.Println(device.Close(), adapter.Objects() == mlx5sim.Objects{}, fabric.Violations())
	// Output:
	// refused: false
	// refused: true
	// refused: false
	// true 2
	// <nil> true <nil>
}
