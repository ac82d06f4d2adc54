// Command mlx5sim serves a software ConnectX to QEMU as a PCI function, over
// vfio-user. Linux's own mlx5 drivers, rdma-core and UCX run on it unmodified.
//
//	mlx5sim --socket /tmp/nic.sock --link roce --log nic.log
//
// It exits when the machine disconnects, with status 1 if the machine's
// software did anything that is undefined on a card.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/signal"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/spf13/pflag"

	"github.com/gouct/gouct/mlx5sim"
)

const usage = `Usage: mlx5sim --socket PATH [FLAGS]

Serves a software ConnectX to a virtual machine. Start QEMU with:

  -object memory-backend-memfd,id=ram,size=2G,share=on -machine q35,memory-backend=ram
  -device '{"driver":"vfio-user-pci","socket":{"type":"unix","path":"PATH"}}'

`

type options struct {
	sockets []string
	log     string
	adapter mlx5sim.Config
	faults  mlx5sim.Faults
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	status := run(ctx, os.Args[1:], os.Stdout, os.Stderr)
	stop()
	os.Exit(status)
}

func run(ctx context.Context, args []string, stdout, stderr io.Writer) (status int) {
	opts, err := parse(args, stdout)
	status = 2
	if err == nil {
		status, err = 1, serve(ctx, opts, stdout)
	}
	if err == nil || errors.Is(err, pflag.ErrHelp) {
		return 0
	}
	_, _ = fmt.Fprintln(stderr, "mlx5sim:", strings.TrimPrefix(err.Error(), "mlx5sim: "))
	return status
}

func parse(args []string, help io.Writer) (o options, err error) {
	flags := pflag.NewFlagSet("mlx5sim", pflag.ContinueOnError)
	flags.SortFlags = false
	flags.Usage = func() { _, _ = fmt.Fprint(help, usage, flags.FlagUsages()) }
	flags.StringArrayVar(&o.sockets, "socket", nil, "listen at `PATH`; repeat it for several adapters on one fabric")
	link := flags.String("link", "ib", "the `LAYER`: ib or roce")
	flags.IntVar(&o.adapter.MTU, "mtu", 4096, "the port's largest packet, in `BYTES`")
	flags.StringVar(&o.log, "log", "", "write each firmware command, failed request and violation to `FILE`")
	flags.BoolVar(&o.adapter.NoDEVX, "no-devx", false, "refuse DEVX contexts")
	flags.BoolVar(&o.adapter.NoBlueFlame, "no-blueflame", false, "offer non-cached doorbell pages only")
	flags.BoolVar(&o.adapter.NoMaskedAtomics, "no-masked-atomics", false, "offer the two standard atomics only")
	flags.BoolVar(&o.adapter.NoDeviceMemory, "no-device-memory", false, "offer no device memory")
	flags.BoolVar(&o.adapter.NoTagMatching, "no-tag-matching", false, "offer no tag matching")
	flags.BoolVar(&o.adapter.NoDC, "no-dc", false, "offer no dynamically connected transport")
	flags.BoolVar(&o.adapter.NoODP, "no-odp", false, "offer no on-demand paging")
	flags.BoolVar(&o.adapter.NoWindows, "no-windows", false, "offer no memory windows")
	flags.BoolVar(&o.adapter.NoECE, "no-ece", false, "offer no enhanced connection establishment")
	flags.BoolVar(&o.adapter.NoMultiPacket, "no-multi-packet", false, "offer no multi-packet receive queues")
	flags.BoolVar(&o.adapter.AdaptiveRouting, "adaptive-routing", false, "let later requests overtake a write")
	flags.BoolVar(&o.adapter.NoForcedOrder, "no-forced-order", false, "with --adaptive-routing, let no queue pair opt out")
	flags.BoolVar(&o.adapter.PlainCQEReplies, "plain-cqe-replies", false, "put an atomic's reply in a CQE as it would be in its buffer")
	flags.BoolVar(&o.adapter.BigEndianAtomics, "big-endian-atomics", false, "return 64-bit atomic results big-endian")
	flags.IntVar(&o.faults.Delay, "delay", 0, "put off placements, responses and completions by up to `STEPS`, at random")
	if err := flags.Parse(args); err != nil {
		return o, err
	}
	switch strings.ToLower(strings.TrimSpace(*link)) {
	case "ib", "infiniband":
	case "roce", "ethernet":
		o.adapter.RoCE = true
	default:
		return o, fmt.Errorf("--link %q is neither ib nor roce", *link)
	}
	switch {
	case flags.NArg() > 0:
		return o, fmt.Errorf("unexpected argument %q; see --help", flags.Arg(0))
	case o.faults.Delay < 0:
		return o, errors.New("--delay cannot be negative")
	case len(o.sockets) == 0 || slices.Contains(o.sockets, ""):
		return o, errors.New("--socket PATH is needed; see --help")
	}
	return o, nil
}

// serve runs one adapter for each socket until all have lost their machines. It
// prints a line when each is listening, and its counters in JSON at the end.
func serve(ctx context.Context, o options, stdout io.Writer) error {
	if o.log != "" {
		log, err := os.Create(o.log)
		if err != nil {
			return err
		}
		defer func() { _ = log.Close() }() // each line was written at once
		o.adapter.Log = log
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	fabric := mlx5sim.NewFabric(mlx5sim.FabricConfig{})
	functions, errs := make([]*mlx5sim.PCIFunction, len(o.sockets)), make([]error, len(o.sockets))
	var servers sync.WaitGroup
	for i, path := range o.sockets {
		f, listener, err := listen(fabric, o, path)
		if err != nil {
			cancel()
			servers.Wait()
			return err
		}
		functions[i] = f
		servers.Go(func() { errs[i] = serveOne(ctx, f, listener) })
		_, _ = fmt.Fprintln(stdout, "listening at", path)
	}
	servers.Wait()
	for _, f := range functions {
		errs = append(errs, json.NewEncoder(stdout).Encode(f.Stats()))
	}
	return errors.Join(append(errs, fabric.Violations())...)
}

func listen(fabric *mlx5sim.Fabric, o options, path string) (*mlx5sim.PCIFunction, *net.UnixListener, error) {
	f, err := fabric.NewPCIFunction(o.adapter)
	if err != nil {
		return nil, nil, err
	}
	f.SetFaults(o.faults)
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
	if errors.Is(err, syscall.EADDRINUSE) {
		err = fmt.Errorf("%w; remove it if no other mlx5sim is using it", err)
	}
	return f, listener, err
}

// serveOne serves the first machine to connect, until it leaves or ctx ends.
func serveOne(ctx context.Context, f *mlx5sim.PCIFunction, listener *net.UnixListener) error {
	closeListener := sync.OnceFunc(func() { _ = listener.Close() })
	defer context.AfterFunc(ctx, closeListener)()
	conn, err := listener.AcceptUnix()
	closeListener()
	if err == nil {
		defer func() { _ = conn.Close() }()
		defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
		err = f.Serve(conn)
	}
	if ctx.Err() != nil {
		return nil
	}
	return err
}
