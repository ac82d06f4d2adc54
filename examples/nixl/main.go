// Nixl serves blocks of memory to NIXL agents, such as client.py beside it.
//
// A client fetches our metadata, and sends its own. It then sends the notification
// "where N", and is answered with the address and size of block N. It reads the block
// by itself, with the notification "read N".
//
//	go run ./examples/nixl
//	python examples/nixl/client.py 127.0.0.1 5555
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"strings"
	"time"

	"github.com/gouct/gouct/ucx"
	"github.com/gouct/gouct/ucx/nixl"
)

const blocks, blockSize = 64, 64 << 10

func main() {
	at := flag.String("l", "127.0.0.1:5555", "the `address` of the metadata socket; whoever reaches it can read the blocks")
	interfaces := flag.String("d", "", "the network `interfaces` to use, with commas between (default all)")
	flag.Parse()
	log.SetFlags(0)

	agent, err := nixl.NewAgent("blocks", nixl.Config{UCX: ucx.Config{Interfaces: strings.Fields(strings.ReplaceAll(*interfaces, ",", " "))}})
	if err != nil {
		log.Fatal(err)
	}
	log.Fatal(errors.Join(serve(agent, *at), agent.Close()))
}

func serve(agent *nixl.Agent, at string) error {
	memory, err := agent.Allocate(blocks*blockSize, ucx.RemoteRead)
	if err != nil {
		return err
	}
	data := memory.Bytes()
	for i := range data {
		data[i] = byte(i/blockSize + i) // which the client checks
	}
	address, err := agent.Listen(at)
	if err != nil {
		return err
	}
	fmt.Println("listening at", address)
	for {
		n, err := agent.NextNotification(context.Background())
		if err != nil {
			return err
		}
		var block uint64
		if _, err := fmt.Sscanf(string(n.Message), "where %d", &block); err != nil || block >= blocks {
			fmt.Printf("%q says %q\n", n.From, n.Message)
		} else if err := tell(agent, n.From, fmt.Appendf(nil, "%d %d", memory.Address()+block*blockSize, blockSize)); err != nil {
			log.Printf("answering %q: %v", n.From, err)
		}
	}
}

func tell(agent *nixl.Agent, name string, message []byte) error {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	peer, err := agent.Peer(ctx, name)
	if err != nil {
		return err
	}
	return peer.Notify(ctx, message)
}
