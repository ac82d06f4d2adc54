package main

import (
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/pflag"

	"github.com/gouct/gouct/cmd/uct_perf/internal/bench"
	"github.com/gouct/gouct/uct/catalog"
)

// A job is one test, as the command line and a line of each batch file set it.
type job struct {
	bench.Params
	names   []string
	counted bool  // -n was given
	sweep   []int // the sizes that take the place of Sizes
	absent  error // why a batch file's line cannot run
}

// options are the command line.
type options struct {
	job
	server     string // the name of the host to connect to
	loopback   bool
	serves     bool
	listen     string
	port       int
	ipv6       bool
	cpus       []int
	batchFiles []string
	profile    string
	tour       bool

	finalOnly, thousands, csv, json bool
}

var errSizeInSweep = errors.New("choose one of -s and --sweep")

func newFlagSet() *pflag.FlagSet {
	f := pflag.NewFlagSet("uct_perf", pflag.ContinueOnError)
	f.SortFlags = false
	f.SetOutput(io.Discard)
	return f
}

// flags returns the flags that a batch file may hold too. They change j.
func (j *job) flags() *pflag.FlagSet {
	f := newFlagSet()
	f.FuncP("test", "t", "the `test` to run", into(&j.Test, bench.FindTest))
	f.FuncP("transport", "x", "the transport's `name`, as uct_info or UCX gives it (default, for UCP tests: the best)", into(&j.Transport, parseName))
	f.FuncP("device", "d", "the device's `name` (default: the transport's best, and never a model)", into(&j.Device, parseName))
	f.StringVar(&j.Path.GID, "gid", j.Path.GID, "the RDMA port's `address`: an IP address, a network interface or a GID index (default: the best)")
	f.Uint8Var(&j.Path.SL, "sl", j.Path.SL, "the service `level` of RDMA packets")
	f.Uint8Var(&j.Path.TrafficClass, "tclass", j.Path.TrafficClass,
		"the traffic `class` of RDMA packets, or 2 for DSCP 0 (default on RoCE v2: the administrator's, or 106)")
	f.StringSliceVar(&j.ModelTraits, "model", j.ModelTraits, "the `traits` of -d sim: "+strings.Join(catalog.ModelTraits(), ", "))
	f.FuncP("layout", "D", "the data `layout`: short, shortiov, bcopy or zcopy; in a UCP test contig or iov, as SEND,RECEIVE (default: the first that fits)",
		into(&j.Layout, parseLayout))
	f.FuncP("size", "s", "the message's size in `bytes`, or its pieces: 16,48,8k or 1024:16 (default 8)", into(&j.Sizes, parseSizes))
	f.FuncP("stride", "i", "the `bytes` from one piece's start to the next's", into(&j.Stride, parseBytes))
	f.FuncP("iterations", "n", "the `count` of iterations, or 0 for no end (default 1000000)", func(text string) error {
		j.counted = true
		return into(&j.Iterations, parseCount)(text)
	})
	f.DurationVar(&j.Duration, "duration", j.Duration, "run for about this `time`, such as 2s, if -n does not end the test first")
	f.FuncP("warmup", "w", "the `count` of warm-up iterations, cut short after 100 ms (default 10000)", into(&j.Warmup, parseCount))
	f.FuncP("outstanding", "O", "the greatest `count` of unfinished operations (default 1 or 32, by test)", into(&j.Outstanding, parseInt))
	f.FuncP("threads", "T", "the `count` of threads, each with a worker of its own (default 1)", into(&j.Threads, parseInt))
	f.FuncP("am-window", "W", "the greatest `count` of unacknowledged active messages (default 127)", into(&j.AmWindow, parseInt))
	f.FuncP("am-header", "H", "the `bytes` of a zcopy active message that go as its header (default 8)", into(&j.AmHeader, parseBytes))
	f.BoolVarP(&j.OneSided, "one-sided", "o", j.OneSided, "the target of puts and atomics does not make progress")
	f.BoolVarP(&j.Wildcard, "wildcard", "C", j.Wildcard, "tagged receives match any tag")
	f.BoolVarP(&j.Unexpected, "unexpected", "U", j.Unexpected, "probe for each tagged message before receiving it")
	f.BoolVar(&j.TagOffload, "tag-offload", j.TagOffload, "the device matches tagged messages (rc_mlx5)")
	f.BoolVarP(&j.CopyActive, "am-copy", "y", j.CopyActive, "the handler of ucp_am_lat and ucp_am_bw copies each message")
	f.FuncP("wait", "E", "the `mode` in which a UCP test waits: poll or sleep (default poll)", func(text string) error {
		mode, err := oneOf("poll", "sleep")(text)
		j.Sleep = mode == "sleep"
		return err
	})
	f.Float64VarP(&j.Percentile, "percentile", "R", j.Percentile, "the `rank` of the percentile column")
	f.BoolVarP(&j.Verify, "verify", "V", j.Verify, "check every payload byte and atomic result")
	f.FuncP("memory", "m", "the `kind` of memory, host or cuda, or the client's and the server's, as in cuda,host (default host)", into(&j.Memory, parseMemory))
	f.Func("blocks", "the `count` of blocks, each of -s bytes, in blocks_get and blocks_put (default 4096)", into(&j.Blocks, parseInt))
	f.BoolVar(&j.GoMemory, "go-memory", j.GoMemory, "use ordinary Go slices, not the library's memory")
	f.DurationVar(&j.Timeout, "timeout", j.Timeout, "fail when nothing has happened for this `time`")
	addUCXFlags(f)
	return f
}

func (o *options) runFlags() *pflag.FlagSet {
	f := newFlagSet()
	f.BoolVarP(&o.loopback, "loopback", "l", false, "be one's own peer")
	f.BoolVar(&o.serves, "server", false, "wait for a client, as any other flag but -l does too")
	f.FuncP("port", "p", "the server's TCP `port` (default 13337)", into(&o.port, parsePort))
	f.Func("listen", "the one `address` that the server listens on (default: all)", into(&o.listen, parseHost))
	f.BoolVarP(&o.ipv6, "ipv6", "6", false, "reach the server by IPv6")
	f.FuncP("cpus", "c", "run on this `list` of CPUs, such as 0,2 or 0-3", into(&o.cpus, parseCPUs))
	f.StringArrayVarP(&o.batchFiles, "batch", "b", nil, "run each line of this `file`: a name, then test flags; several files multiply")
	f.Func("sweep", "run each doubling of the size in this `range`, such as 8:1M", into(&o.sweep, parseSweep))
	f.StringVar(&o.profile, "cpuprofile", "", "write a CPU profile to this `file`")
	return f
}

func (o *options) outputFlags() *pflag.FlagSet {
	f := newFlagSet()
	f.BoolVarP(&o.finalOnly, "final", "f", false, "print only final results")
	f.BoolVarP(&o.thousands, "thousands", "N", false, "separate thousands")
	f.BoolVarP(&o.csv, "csv", "v", false, "print CSV")
	f.BoolVar(&o.json, "json", false, "print a line of JSON for each test")
	return f
}

// commandFlags returns the flags that only the command line may hold.
func (o *options) commandFlags() *pflag.FlagSet {
	f := o.runFlags()
	f.AddFlagSet(o.outputFlags())
	return f
}

// parseOptions returns pflag.ErrHelp for -h.
func parseOptions(args []string) (*options, error) {
	o := &options{job: job{Params: bench.Defaults()}, port: 13337, tour: true}
	f := o.flags()
	f.AddFlagSet(o.commandFlags())
	if err := parseFlags(f, args); err != nil {
		return nil, err
	}
	f.Visit(func(flag *pflag.Flag) { o.tour = o.tour && (flag.Name == "json" || flag.Name == "verify") })
	if f.NArg() > 0 {
		var err error
		o.server, err = parseHost(f.Arg(0))
		if err != nil {
			return nil, err
		}
		o.tour = false
	}
	switch {
	case f.NArg() > 1:
		return nil, fmt.Errorf("there can be only one server, but %q are not flags", f.Args())
	case o.server != "" && o.loopback:
		return nil, fmt.Errorf("-l takes no server, but %q names one", o.server)
	case (o.serves || o.listen != "") && (o.server != "" || o.loopback):
		return nil, errors.New("--server and --listen go with neither a server's name nor -l")
	case o.csv && o.json:
		return nil, errors.New("choose one of -v and --json")
	case o.sweep != nil && f.Changed("size"):
		return nil, errSizeInSweep
	}
	return o, nil
}

func usage() string {
	var text strings.Builder
	text.WriteString(`Measures gouct's transports, with the tests, flags and output of ucx_perftest.

Usage:
  uct_perf [--json]                       a checked tour of this machine's transports
  uct_perf -l -t TEST -x TRANSPORT ...    one process, as its own peer
  uct_perf --server ...                   a server, which needs no test flags
  uct_perf HOST -t TEST -x TRANSPORT ...  its client
  mpiexec -n 2 uct_perf -t TEST ...       both, under MPICH or Slurm

Tests:
`)
	for _, test := range bench.Tests {
		fmt.Fprintf(&text, "  %-13s %s %s\n", test.Name, test.Layer, test.Description)
	}
	o := options{job: job{Params: bench.Defaults()}}
	fmt.Fprintf(&text, "\nTest flags:\n%s\nRunning:\n%s\nOutput:\n%s",
		o.flags().FlagUsages(), o.runFlags().FlagUsages(), o.outputFlags().FlagUsages())
	return strings.ReplaceAll(text.String(), "[=true|false]", "             ")
}
