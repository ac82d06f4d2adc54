package main

import (
	"cmp"
	"fmt"
	"time"
)

// A row is a workload under one load.
type row struct {
	name     string
	workload *workload
	// baseline, if set, is what the socket runs in place of the workload.
	baseline      *workload
	size, callers int
	// shm and tcp are the ratios to reach. Zero is no target.
	shm, tcp float64
	// ucpnet, if set, replaces both for that package.
	ucpnet float64

	// rate, if set, is the steady number of requests a second. Such a row compares
	// CPU time rather than speed.
	rate int
	// maxP99, if set, is the target. No socket runs such a row.
	maxP99 time.Duration
	// noAllocations is a further target.
	noAllocations bool
	// procs, if set, is GOMAXPROCS in both processes.
	procs int
	// busy keeps all the server's processors busy with other goroutines.
	busy bool
	// roundTrip, if set, puts a delay line between the processes.
	roundTrip time.Duration
	// againstTCP takes a TCP socket for the baseline, in place of a unix socket.
	againstTCP bool
	// stretch, if set, multiplies the time of a run that settles slowly.
	stretch int
}

func (r row) shmTarget() float64 { return r.shm }
func (r row) tcpTarget() float64 { return r.tcp }
func (r row) tlsTarget() float64 { return min(r.tcp, 0.9) }

func (r row) ucpnetSHMTarget() float64 { return cmp.Or(r.ucpnet, r.shm) }

// ucpnetTCPTarget asks for no more than a socket gives, since that is what it is.
func (r row) ucpnetTCPTarget() float64 { return cmp.Or(r.ucpnet, min(r.tcp, 0.95)) }

const (
	kb = 1 << 10
	mb = 1 << 20
)

// The last number in a name counts the callers. gRPC's share a connection, as do
// those of Conn.Call; the others have one each.
var rows = []row{
	{name: "grpc/100B/1", workload: grpcUnary, size: 100, callers: 1, shm: 2, tcp: 0.95},
	{name: "grpc/100B/1/one-proc", workload: grpcUnary, size: 100, callers: 1, procs: 1, shm: 2, tcp: 0.95},
	{name: "grpc/100B/16", workload: grpcUnary, size: 100, callers: 16, shm: 1.15, tcp: 0.95},
	{name: "grpc/100B/64", workload: grpcUnary, size: 100, callers: 64, shm: 1.15, tcp: 0.95},
	{name: "grpc/512KB/1", workload: grpcUnary, size: 512 * kb, callers: 1, shm: 1.3, tcp: 0.95},
	{name: "http/1KB/1", workload: httpPost, size: kb, callers: 1, shm: 2.3, tcp: 0.95},
	{name: "http/1KB/16", workload: httpPost, size: kb, callers: 16, shm: 1.5, tcp: 0.95},
	{name: "http/1KB/64", workload: httpPost, size: kb, callers: 64, shm: 1.5, tcp: 0.95},
	{name: "http/512KB/1", workload: httpPost, size: 512 * kb, callers: 1, shm: 3, tcp: 0.95},

	{name: "cpu/http/1000rps", workload: httpPost, size: kb, callers: 16, rate: 1000, shm: 1, tcp: 0.95},
	{name: "cpu/http/10000rps", workload: httpPost, size: kb, callers: 16, rate: 10_000, shm: 1, tcp: 0.95},
	{name: "cpu/grpc/1000rps", workload: grpcUnary, size: 100, callers: 16, rate: 1000, shm: 1, tcp: 0.95},
	{name: "cpu/grpc/10000rps", workload: grpcUnary, size: 100, callers: 16, rate: 10_000, shm: 1, tcp: 0.95},

	{name: "echo/100B/1", workload: echo, size: 100, callers: 1, shm: 25, tcp: 1.5},
	{name: "echo/100B/32", workload: echo, size: 100, callers: 32, shm: 5, tcp: 1},
	{name: "echo/8B/1", workload: echo, size: 8, callers: 1},
	{name: "echo/8B/1/after-bursts", workload: echoAfterBursts, size: 8, callers: 1},
	{name: "echo/40KB/1", workload: echo, size: 40 * kb, callers: 1, shm: 2, tcp: 0.95},
	{name: "echo/40KB/16", workload: echo, size: 40 * kb, callers: 16, shm: 2, tcp: 0.95},
	{name: "echo/1MB/1", workload: echo, size: mb, callers: 1, shm: 2, tcp: 0.95},
	{name: "echo/1MB/16", workload: echo, size: mb, callers: 16, shm: 2, tcp: 0.95},
	{name: "stream/40KB/1", workload: stream, size: 40 * kb, callers: 1, shm: 2, tcp: 0.95},
	{name: "stream/40KB/16", workload: stream, size: 40 * kb, callers: 16, shm: 2, tcp: 0.95},
	{name: "stream/1MB/1", workload: stream, size: mb, callers: 1, shm: 2, tcp: 0.95},
	{name: "stream/1MB/16", workload: stream, size: mb, callers: 16, shm: 2, tcp: 0.95},

	{name: "dial/100B/1", workload: dialEchoClose, size: 100, callers: 1, againstTCP: true, shm: 0.5, tcp: 0.5, ucpnet: 0.9},

	{name: "10ms/write/1MB/1", workload: stream, size: mb, callers: 1, roundTrip: 10 * time.Millisecond, stretch: 5, tcp: 0.9},
	{name: "10ms/send/1MB/1", workload: sends, baseline: stream, size: mb, callers: 1, roundTrip: 10 * time.Millisecond, stretch: 5, tcp: 0.9},

	{name: "busy/http/1KB/16", workload: httpPost, size: kb, callers: 16, busy: true, stretch: 2, shm: 0.9, tcp: 0.9},
	{name: "busy/stream/1MB/1", workload: stream, size: mb, callers: 1, busy: true, stretch: 5, shm: 0.9, tcp: 0.9},

	{name: "call/100B/1", workload: calls, baseline: grpcUnary, size: 100, callers: 1, noAllocations: true, shm: 10},
	{name: "call/100B/64", workload: calls, baseline: grpcUnary, size: 100, callers: 64, noAllocations: true, shm: 5},
	{name: "beside/get/16", workload: callsBesideGets, size: 100, callers: 16, rate: 1000, stretch: 3, maxP99: 2 * time.Millisecond},
	{name: "beside/send/16", workload: callsBesideSends, size: 100, callers: 16, rate: 1000, stretch: 3, maxP99: 2 * time.Millisecond},
	{name: "beside/allocate/16", workload: callsBesideAllocation, size: 100, callers: 16, rate: 1000, stretch: 3, maxP99: 2 * time.Millisecond},
}

func findRow(name string) (row, error) {
	for _, r := range rows {
		if r.name == name {
			return r, nil
		}
	}
	return row{}, fmt.Errorf("there is no row %q", name)
}
