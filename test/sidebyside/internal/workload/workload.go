// Package workload times what ucx_perftest and uct_perf cannot: the blocking
// API, a receiver that reads every byte, a working set larger than the cache, many
// senders, and setting up. Each loop is written once, and runs over gouct and over
// plain sockets alike.
package workload

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"time"
)

// An API is the calls through which the data moves.
type API string

// The APIs.
const (
	UCT API = "uct"
	// Tagged is blocking ucp: Send, Recv and remote access.
	Tagged API = "ucp"
	// Active is ucp's SendActive.
	Active API = "active"
	// Conn is ucp as a net.Conn.
	Conn API = "conn"
	// Call is ucp's Conn.Call.
	Call API = "call"
	// UCPNet is package ucpnet, and UCX package ucx.
	UCPNet API = "ucpnet"
	UCX    API = "ucx"
	// Socket is a unix socket in place of shm, and otherwise a TCP socket.
	Socket API = "socket"
)

// A Loop is what is repeated and timed.
type Loop string

// The loops.
const (
	// PingPong is timed one way, as ucx_perftest's are.
	PingPong Loop = "ping-pong"
	Stream   Loop = "stream"
	// Put ends with one flush, and PutFlush waits for each put to arrive.
	Put      Loop = "put"
	PutFlush Loop = "put+flush"
	Get      Loop = "get"
	FetchAdd Loop = "fetch-add"
	// GetBlocks and PutBlocks move scattered blocks of the job's size, and are timed for each block.
	GetBlocks Loop = "get-blocks"
	PutBlocks Loop = "put-blocks"
	// Connect lasts until a byte has gone each way.
	Connect Loop = "connect"
	Close   Loop = "close"
	// Allocate fills the memory too. It and Register include the release.
	Allocate Loop = "allocate"
	Register Loop = "register"
)

func (l Loop) movesBlocks() bool { return l == GetBlocks || l == PutBlocks }

func (l Loop) isOneSided() bool {
	return l == Put || l == PutFlush || l == Get || l == FetchAdd || l.movesBlocks()
}

// Buffers is how many an iteration moves.
func (l Loop) Buffers() int {
	if l.movesBlocks() {
		return Blocks
	}
	return 1
}

// A Job is one loop at several sizes. Both sides are given the same one.
type Job struct {
	API               API
	Loop              Loop
	Transport, Device string
	// TLS encrypts the connections of ucp, or the sockets.
	TLS bool
	// Host is the server's IP address for the data.
	Host  string
	Sizes []int
	// Senders is the number of connections, each with a goroutine at either end.
	// Under UCT they are endpoints that one goroutine takes in turn.
	Senders int
	// GoMemory takes buffers from the Go heap, not from the library.
	GoMemory bool
	// WorkingSet, if set, is how many bytes the buffers move through, and makes
	// whoever gets data read all of it. Otherwise one buffer is reused unread.
	WorkingSet int
	// Sample is about how long each size is timed for.
	Sample time.Duration
}

// A round is the client's order to do Count operations on each channel.
type round struct{ Size, Count int }

// Serve does the server's part of a job, for the client at the other end of conn.
func Serve(conn net.Conn, job Job) (err error) {
	s, err := openSide(conn, job, true)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, s.close()) }()
	for {
		var r round
		if err := s.control.in.Decode(&r); err != nil || r.Count == 0 {
			return err
		}
		if _, err := s.play(r); err != nil {
			return err
		}
	}
}

// Run does the client's part, and returns the nanoseconds that an operation took
// at each size.
func Run(conn net.Conn, job Job) (times []float64, err error) {
	s, err := openSide(conn, job, false)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, s.close()) }()
	// One lap maps the peer's pages, and grows the kernel's buffers.
	if size := min(slices.Max(job.Sizes), 1<<20); job.WorkingSet > 0 && size >= 4<<10 {
		if _, err := s.order(round{size, max(1, job.WorkingSet/len(s.lanes)/size/job.Loop.Buffers())}); err != nil {
			return nil, err
		}
	}
	for _, size := range job.Sizes {
		ns, err := s.sample(size)
		if err != nil {
			return nil, fmt.Errorf("%d bytes: %w", size, err)
		}
		times = append(times, ns)
	}
	return times, s.control.out.Encode(round{})
}

// sample warms up in growing rounds, and times a last one of about Job.Sample.
func (s *side) sample(size int) (float64, error) {
	count := 1
	for {
		start := time.Now()
		if _, err := s.order(round{size, count}); err != nil {
			return 0, err
		}
		took := time.Since(start)
		if took > s.Sample/8 && (count > 1 || size*s.Loop.Buffers() >= 1<<20) {
			count = max(1, int(time.Duration(count)*s.Sample/took))
			break
		}
		count *= 4
	}
	took, err := s.order(round{size, count})
	if s.Loop == PingPong {
		count *= 2
	}
	return float64(took) / float64(count*s.Loop.Buffers()*len(s.lanes)), err
}

func (s *side) order(r round) (time.Duration, error) {
	if err := s.control.out.Encode(r); err != nil {
		return 0, err
	}
	return s.play(r)
}

// control is the connection over which the two sides agree.
type control struct {
	in  *json.Decoder
	out *json.Encoder
}

func newControl(conn io.ReadWriter) control {
	return control{json.NewDecoder(conn), json.NewEncoder(conn)}
}

// swap returns what the peer passed. It is also a barrier.
func (c control) swap(ours []byte) (theirs []byte, err error) {
	if err := c.out.Encode(ours); err != nil {
		return nil, err
	}
	err = c.in.Decode(&theirs)
	return theirs, err
}
