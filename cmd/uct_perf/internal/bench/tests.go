package bench

import (
	"fmt"
	"slices"
	"strings"

	"github.com/gouct/gouct/uct"
)

// An operation is what a test posts.
type operation uint8

const (
	opAm operation = iota
	opPut
	opGet
	opAdd
	opFetchAdd
	opSwap
	opCompareSwap
	opTag
	opTagSync
	opStream
)

// atomic returns the operation as uct names it, if it is an atomic one.
func (op operation) atomic() (uct.AtomicOp, bool) {
	switch op {
	case opAdd, opFetchAdd:
		return uct.AtomicAdd, true
	case opSwap:
		return uct.AtomicSwap, true
	case opCompareSwap:
		return uct.AtomicCompareSwap, true
	}
	return 0, false
}

func (op operation) isAtomic() bool {
	_, ok := op.atomic()
	return ok
}

func (op operation) fetchesWord() bool { return op.isAtomic() && op != opAdd }

// A Layer is the API that a test measures.
type Layer string

// The layers.
const (
	UCT Layer = "UCT"
	UCP Layer = "UCP"
)

// A shape is the form of a test's loop.
type shape uint8

const (
	// pingPong sends a message each way in every iteration.
	pingPong shape = iota
	// request sends one way, and by default waits for each answer.
	request
	// stream sends one way, as fast as the window allows.
	stream
	// scatter moves many blocks in each iteration, with one ucp.Transfer.
	scatter
)

// A Test is one of the tests that -t names.
type Test struct {
	Name, Description string
	Layer             Layer

	op     operation
	shape  shape
	window int // the default of Params.Outstanding
}

// Tests lists every test.
var Tests = []Test{
	{"am_lat", "active message latency", UCT, opAm, pingPong, 1},
	{"put_lat", "put latency", UCT, opPut, pingPong, 1},
	{"add_lat", "atomic add latency", UCT, opAdd, pingPong, 1},
	{"get", "get latency / bandwidth / message rate", UCT, opGet, request, 1},
	{"fadd", "atomic fetch-and-add latency / rate", UCT, opFetchAdd, request, 1},
	{"swap", "atomic swap latency / rate", UCT, opSwap, request, 1},
	{"cswap", "atomic compare-and-swap latency / rate", UCT, opCompareSwap, request, 1},
	{"am_bw", "active message bandwidth / message rate", UCT, opAm, stream, 1},
	{"put_bw", "put bandwidth / message rate", UCT, opPut, stream, 32},
	{"get_bw", "get bandwidth / message rate", UCT, opGet, stream, 32},
	{"add_mr", "atomic add message rate", UCT, opAdd, stream, 1},

	{"tag_lat", "tag match latency", UCP, opTag, pingPong, 1},
	{"tag_bw", "tag match bandwidth", UCP, opTag, stream, 32},
	{"tag_sync_lat", "tag sync match latency", UCP, opTagSync, pingPong, 1},
	{"tag_sync_bw", "tag sync match bandwidth", UCP, opTagSync, stream, 32},
	{"ucp_put_lat", "put latency", UCP, opPut, pingPong, 1},
	{"ucp_put_bw", "put bandwidth", UCP, opPut, stream, 32},
	{"ucp_get", "get latency / bandwidth / message rate", UCP, opGet, request, 1},
	{"ucp_add", "atomic add bandwidth / message rate", UCP, opAdd, stream, 1},
	{"ucp_fadd", "atomic fetch-and-add latency / bandwidth / rate", UCP, opFetchAdd, request, 1},
	{"ucp_swap", "atomic swap latency / bandwidth / rate", UCP, opSwap, request, 1},
	{"ucp_cswap", "atomic compare-and-swap latency / bandwidth / rate", UCP, opCompareSwap, request, 1},
	{"stream_bw", "stream bandwidth", UCP, opStream, stream, 1},
	{"stream_lat", "stream latency", UCP, opStream, pingPong, 1},
	{"ucp_am_lat", "am latency", UCP, opAm, pingPong, 1},
	{"ucp_am_bw", "am bandwidth / message rate", UCP, opAm, stream, 32},

	{"blocks_get", "transfers that read scattered blocks", UCP, opGet, scatter, 1},
	{"blocks_put", "transfers that write scattered blocks", UCP, opPut, scatter, 1},
}

// FindTest returns the test with the given name, in any case.
func FindTest(name string) (Test, error) {
	i := slices.IndexFunc(Tests, func(t Test) bool { return strings.EqualFold(t.Name, strings.TrimSpace(name)) })
	if i >= 0 {
		return Tests[i], nil
	}
	var names []string
	for _, t := range Tests {
		names = append(names, t.Name)
	}
	return Test{}, fmt.Errorf("there is no test %q: choose from %s", name, strings.Join(names, ", "))
}

// MarshalText writes the test's name.
func (t Test) MarshalText() ([]byte, error) { return []byte(t.Name), nil }

// UnmarshalText is FindTest.
func (t *Test) UnmarshalText(name []byte) (err error) {
	*t, err = FindTest(string(name))
	return err
}

// MeasuresLatency reports whether an iteration's time is a latency, rather than
// the overhead of posting.
func (t Test) MeasuresLatency() bool { return t.shape != stream }

// Scattered reports whether an iteration moves many blocks.
func (t Test) Scattered() bool { return t.shape == scatter }

// Layouts returns the layouts that the test has.
func (t Test) Layouts() []Layout {
	if t.Layer == UCP && t.op.access() == 0 {
		return []Layout{Auto, SendIOV, RecvIOV, BothIOV}
	}
	if t.Layer == UCP {
		return []Layout{Auto}
	}
	switch t.op {
	case opAm:
		return []Layout{Short, Bcopy, Zcopy, ShortIOV}
	case opPut:
		return []Layout{Short, Bcopy, Zcopy}
	case opGet:
		return []Layout{Bcopy, Zcopy}
	}
	return []Layout{Short}
}

// messages returns how many messages an iteration counts as.
func (t Test) messages() float64 {
	if t.shape == pingPong {
		return 2
	}
	return 1
}

// access returns what the operation needs of its target's memory.
func (op operation) access() uct.Access {
	switch {
	case op == opPut:
		return uct.RemoteWrite
	case op == opGet:
		return uct.RemoteRead
	case op.isAtomic():
		return uct.RemoteAtomic
	}
	return 0
}
