// Blobstore is a small storage service on ucp. A client asks where a blob is with
// a call, and then reads it straight from the server's memory.
//
//	blobstore serve HOST:PORT
//	blobstore read HOST:PORT [READS]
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
	numBlobs = 4
	blobSize = 1 << 20
	readers  = 16
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, os.Args[1:])
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "blobstore:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string) (err error) {
	switch {
	case len(args) == 2 && args[0] == "serve":
		s, err := listen(ucp.Config{}, args[1])
		if err != nil {
			return err
		}
		fmt.Println("serving on", s.Addr())
		return s.serve(ctx)
	case len(args) == 2 && args[0] == "read":
		return report(ctx, args[1], 1000)
	case len(args) == 3 && args[0] == "read":
		if reads, err := strconv.Atoi(args[2]); err == nil && reads > 0 {
			return report(ctx, args[1], reads)
		}
	}
	return errors.New("usage: blobstore serve HOST:PORT | blobstore read HOST:PORT [READS]")
}

func report(ctx context.Context, address string, reads int) error {
	c, start := &client{address: address}, time.Now()
	// Only a server that has been seen is waited for, so a wrong address fails at once.
	if _, err := c.connect(ctx, nil); err != nil {
		return err
	}
	if err := errors.Join(c.checkBlobs(ctx, reads), c.close()); err != nil {
		return err
	}
	fmt.Printf("read and checked %d blobs of 1 MiB in %v over %v\n", reads, time.Since(start).Round(time.Millisecond), c.path)
	return nil
}
