// Kvcache is a cache of blocks, as an inference service keeps for its prompts. A client asks
// where some thousands of blocks are, and fetches them all with one transfer while it works
// on the request before. The server evicts blocks whenever it needs room, even in mid-transfer.
//
//	kvcache serve HOST:PORT
//	kvcache fetch HOST:PORT [REQUESTS]
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strconv"
	"time"

	"github.com/gouct/gouct/ucp"
)

const (
	cachedBlocks  = 16384
	requestBlocks = 2048
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, os.Args[1:])
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "kvcache:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string) error {
	switch {
	case len(args) == 2 && args[0] == "serve":
		s, err := listen(ucp.Config{}, args[1], cachedBlocks)
		if err != nil {
			return err
		}
		fmt.Println("serving on", s.listener.Addr())
		return s.serve(ctx)
	case len(args) == 2 && args[0] == "fetch":
		return report(ctx, args[1], 100)
	case len(args) == 3 && args[0] == "fetch":
		if requests, err := strconv.Atoi(args[2]); err == nil && requests > 0 {
			return report(ctx, args[1], requests)
		}
	}
	return errors.New("usage: kvcache serve HOST:PORT | kvcache fetch HOST:PORT [REQUESTS]")
}

func report(ctx context.Context, address string, requests int) error {
	c, start := &client{address: address, timeout: 10 * time.Second}, time.Now()
	// Only a server that has been seen is waited for, so a wrong address fails at once.
	if err := c.connect(ctx); err != nil {
		return err
	}
	defer c.disconnect()
	if err := c.work(ctx, requests, requestBlocks, 2*cachedBlocks, nil); err != nil {
		return err
	}
	fmt.Printf("fetched and checked %d requests of %d blocks in %v over %v; %d blocks were evicted under way, and it connected %d times\n",
		requests, requestBlocks, time.Since(start).Round(time.Millisecond), c.path, c.evicted, c.connections)
	return nil
}
