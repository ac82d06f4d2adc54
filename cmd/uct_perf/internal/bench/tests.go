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

// A shape is the form of a test's loop.
type shape uint8

const (
	// pingPong sends a message each way in every iteration.
	pingPong shape = iota
	// request sends one way, and by default waits for each answer.
	request
	// stream sends one way, as fast as the window allows.
	stream
)

// A Test is one of the tests that -t names.
type Test struct {
	Name, Description string

	op     operation
	shape  shape
	window int // the default of Params.Outstanding
}

// Tests lists every test.
var Tests = []Test{
	{"am_lat", "active message latency", opAm, pingPong, 1},
	{"put_lat", "put latency", opPut, pingPong, 1},
	{"add_lat", "atomic add latency", opAdd, pingPong, 1},
	{"get", "get latency / bandwidth / message rate", opGet, request, 1},
	{"fadd", "atomic fetch-and-add latency / rate", opFetchAdd, request, 1},
	{"swap", "atomic swap latency / rate", opSwap, request, 1},
	{"cswap", "atomic compare-and-swap latency / rate", opCompareSwap, request, 1},
	{"am_bw", "active message bandwidth / message rate", opAm, stream, 1},
	{"put_bw", "put bandwidth / message rate", opPut, stream, 32},
	{"get_bw", "get bandwidth / message rate", opGet, stream, 32},
	{"add_mr", "atomic add message rate", opAdd, stream, 1},
}

// FindTest returns the test with the given name, in any case.
func FindTest(name string) (Test, error) {
	i := slices.IndexFunc(Tests, func(t Test) bool { return strings.EqualFold(t.Name, name) })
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

// Layouts returns the layouts that the test has.
func (t Test) Layouts() []Layout {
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
