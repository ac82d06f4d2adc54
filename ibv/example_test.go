package ibv_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/gouct/gouct/ibv"
)

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}

// This connects two queue pairs of one device, and writes into the memory of the
// second. Real peers would exchange the addresses and the Remote over a socket.
func Example() {
	dev := must(ibv.Open(""))
	defer func() { _ = dev.Close() }() // closes everything below too
	pd := must(dev.AllocPD())
	cq := must(dev.CreateCQ(ibv.CQConfig{}))
	a := must(pd.CreateQP(ibv.QPConfig{SendCQ: cq}))
	b := must(pd.CreateQP(ibv.QPConfig{SendCQ: cq}))
	if err := errors.Join(a.Connect(b.Address()), b.Connect(a.Address())); err != nil {
		log.Fatal(err)
	}

	target := make([]byte, 5)
	mr := must(pd.Register(target, ibv.RemoteWrite))
	must(a.PostSend(ibv.SendWR{Op: ibv.OpWrite, Flags: ibv.Signaled, Inline: []byte("hello"), Remote: mr.Remote(0)}))
	var wc [1]ibv.WC
	must(cq.Wait(context.Background(), wc[:]))
	fmt.Println(string(target), wc[0].Err())
}

func ExampleDevices() {
	for _, d := range must(ibv.Devices()) {
		fmt.Println(d.Name, d.Driver, d.Err)
	}
}
