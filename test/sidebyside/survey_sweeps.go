package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/gouct/gouct/test/sidebyside/internal/workload"
)

// A sweep is one operation at many sizes, beside its peer.
type sweep struct {
	link link
	// test, with flags, is what ucx_perftest runs. If it is empty, the peer is the
	// workload over plain sockets.
	test, flags string
	// layouts are those of a UCT test, which uct_perf runs too. The first that is
	// long enough takes each size.
	layouts []layout
	// api and loop are the workload that we run otherwise.
	api     workload.API
	loop    workload.Loop
	senders int

	least, most int
	variant     variant
}

type layout struct {
	name string
	most int
}

const (
	largest = 64 * mib
	// workingSet is twice the largest common last-level cache of one core complex.
	workingSet = 64 * mib
	crowd      = 16
	// The limits of active messages, in whichever of the two programs is lower.
	shmShort, shmBcopy = 100, 8192
	tcpShort, tcpZcopy = 8000, 64<<10 - 8
	xdpMessage         = 1000
	// The limits of our bcopy operations.
	shmCopied, tcpCopied = 32<<10 - 64, 256 << 10
	// The model locks memory as a card does, which bounds its zcopy operations.
	mlx5Short, mlx5Bcopy, mlx5Zcopy = 128, 8000, 500_009
)

var sweeps = slices.Concat(
	loopsOfUCX(),
	blockingBesideUCX(shm), blockingBesideUCX(tcp), packageUCX(),
	besideSockets(shm), besideSockets(tcp),
	inPlaceOfSockets(shm, workload.UCPNet), inPlaceOfSockets(tcp, workload.UCPNet), inPlaceOfSockets(tls, workload.Conn),
	uctBesideSockets(shm, shmCopied), uctBesideSockets(tcp, tcpCopied), uctBesideSockets(xdp, xdpMessage),
	settingUp(shm), settingUp(tcp),
	dcBesideRC(),
)

// loopsOfUCX are ucx_perftest's UCT tests, where UCX's transport has them.
func loopsOfUCX() (all []sweep) {
	add := func(l link, tests string, least int, v variant, layouts ...layout) {
		for test := range strings.FieldsSeq(tests) {
			all = append(all, sweep{link: l, test: test, layouts: layouts, least: least, most: layouts[len(layouts)-1].most, variant: v})
		}
	}
	add(shm, "am_lat am_bw", 8, "", layout{"short", shmShort}, layout{"bcopy", shmBcopy})
	add(shm, "put_lat put_bw", 1, "", layout{"short", 1000}, layout{"bcopy", shmCopied})
	add(shm, "get", 1, "", layout{"bcopy", largest})
	add(cma, "put_bw get_bw", 1, goMemory, layout{"zcopy", largest})
	add(shm, "add_mr fadd swap cswap", 4, "", layout{"short", 8})
	add(tcp, "am_lat am_bw", 8, "", layout{"short", 1000}, layout{"bcopy", tcpShort}, layout{"zcopy", tcpZcopy})
	add(tcp, "put_bw", 1, "", layout{"zcopy", largest})
	add(xdp, "am_lat am_bw", 8, "", layout{"short", 100}, layout{"bcopy", xdpMessage})
	add(xdp, "put_bw", 1, "", layout{"zcopy", largest})
	return all
}

// blockingBesideUCX puts blocking calls beside UCP tests with one operation
// outstanding, on a worker that is safe for threads as a Conn is.
func blockingBesideUCX(l link) (all []sweep) {
	add := func(api workload.API, loop workload.Loop, test string, variants ...variant) {
		for _, v := range variants {
			all = append(all, sweep{link: l, test: test, flags: "-O 1 -M multi", api: api, loop: loop, senders: 1, least: 1, most: largest, variant: v})
		}
	}
	kinds := kindsOfMemory(l)
	add(workload.Tagged, workload.PingPong, "tag_lat", kinds...)
	add(workload.Tagged, workload.Stream, "tag_bw", kinds...)
	add(workload.Active, workload.Stream, "ucp_am_bw", goMemory)
	add(workload.Conn, workload.PingPong, "stream_lat", goMemory)
	add(workload.Conn, workload.Stream, "stream_bw", goMemory)
	add(workload.Tagged, workload.Put, "ucp_put_bw", kinds...)
	add(workload.Tagged, workload.Get, "ucp_get", kinds...)
	add(workload.Tagged, workload.FetchAdd, "ucp_fadd", kinds...)
	for i := range kinds {
		atomic := &all[len(all)-1-i]
		atomic.least, atomic.most = 4, 8
	}
	return all
}

// packageUCX puts two ends of package ucx beside two of UCX.
func packageUCX() (all []sweep) {
	add := func(loop workload.Loop, test string) {
		all = append(all, sweep{link: tcp, test: test, flags: "-O 1 -M multi", api: workload.UCX, loop: loop, senders: 1, least: 1, most: largest, variant: goMemory})
	}
	add(workload.PingPong, "tag_lat")
	add(workload.Stream, "tag_bw")
	add(workload.Put, "ucp_put_bw")
	add(workload.Get, "ucp_get")
	return all
}

// dcBesideRC times the model as much as the drivers, and says nothing about a card.
func dcBesideRC() (all []sweep) {
	add := func(test string, least int, layouts ...layout) {
		all = append(all, sweep{link: dc, test: test, layouts: layouts, least: least, most: layouts[len(layouts)-1].most})
	}
	add("am_lat", 8, layout{"short", mlx5Short}, layout{"bcopy", mlx5Bcopy})
	add("am_bw", 8, layout{"short", mlx5Short}, layout{"bcopy", mlx5Bcopy})
	add("put_bw", 1, layout{"short", mlx5Short}, layout{"zcopy", mlx5Zcopy})
	add("get_bw", 1, layout{"zcopy", mlx5Zcopy})
	add("fadd", 4, layout{"short", 8})
	return all
}

// kindsOfMemory leaves out library memory where that is ordinary memory.
func kindsOfMemory(l link) []variant {
	if l == shm {
		return []variant{"", goMemory}
	}
	return []variant{goMemory}
}

func besideSockets(l link) (all []sweep) {
	add := func(api workload.API, loop workload.Loop, senders int, variants ...variant) {
		for _, v := range variants {
			all = append(all, sweep{link: l, api: api, loop: loop, senders: senders, least: 1, most: workingSet / senders / loop.Buffers(), variant: v})
		}
	}
	for _, senders := range []int{1, crowd} {
		add(workload.Conn, workload.PingPong, senders, goMemory)
		add(workload.Conn, workload.Stream, senders, goMemory)
		add(workload.Call, workload.PingPong, senders, goMemory)
		add(workload.Tagged, workload.Stream, senders, kindsOfMemory(l)...)
		add(workload.Tagged, workload.Get, senders, kindsOfMemory(l)...)
	}
	add(workload.Tagged, workload.PutFlush, 1, kindsOfMemory(l)...)
	add(workload.Active, workload.Stream, 1, goMemory)
	add(workload.Tagged, workload.GetBlocks, 1, kindsOfMemory(l)...)
	add(workload.Tagged, workload.PutBlocks, 1, kindsOfMemory(l)...)
	return all
}

// inPlaceOfSockets is for the APIs that are only a net.Conn. Their crowd is an odd one.
func inPlaceOfSockets(l link, api workload.API) (all []sweep) {
	add := func(loop workload.Loop, senders, most int) {
		all = append(all, sweep{link: l, api: api, loop: loop, senders: senders, least: 1, most: most})
	}
	add(workload.PingPong, 1, 5*mib)
	add(workload.Stream, 1, 5*mib)
	add(workload.PingPong, 7, 5*mib)
	add(workload.Connect, 1, 1)
	add(workload.Close, 1, 1)
	return all
}

func uctBesideSockets(l link, longestMessage int) (all []sweep) {
	add := func(loop workload.Loop, senders, least, most int, variants ...variant) {
		for _, v := range variants {
			all = append(all, sweep{link: l, api: workload.UCT, loop: loop, senders: senders, least: least, most: most, variant: v})
		}
	}
	add(workload.Stream, 1, 1, longestMessage, goMemory)
	add(workload.Stream, crowd, 1, longestMessage, goMemory)
	add(workload.PutFlush, 1, 1, largest, kindsOfMemory(l)...)
	add(workload.Get, 1, 1, largest, kindsOfMemory(l)...)
	add(workload.FetchAdd, 1, 8, 8, goMemory)
	return all
}

func settingUp(l link) (all []sweep) {
	for _, api := range []workload.API{workload.UCT, workload.Tagged} {
		for _, loop := range []workload.Loop{workload.Connect, workload.Close} {
			all = append(all, sweep{link: l, api: api, loop: loop, senders: 1, least: 1, most: 1})
		}
	}
	// The peer is mmap or mlock, which the usual limit on locked memory bounds.
	for _, loop := range []workload.Loop{workload.Allocate, workload.Register} {
		all = append(all, sweep{link: l, api: workload.Tagged, loop: loop, senders: 1, least: 4099, most: 4 * mib})
	}
	return all
}

// A peer is what a sweep is compared with.
type peer string

const (
	ucxPeer    peer = "ucx"
	socketPeer peer = "socket"
	rcPeer     peer = "rc"
)

var peerTitles = map[peer]string{ucxPeer: "UCX", socketPeer: "a socket", rcPeer: "RC, on the model"}

func (s sweep) peer() peer {
	switch {
	case s.link.model:
		return rcPeer
	case s.test == "":
		return socketPeer
	}
	return ucxPeer
}

// operation names the sweep among those with the same peer.
func (s sweep) operation() string {
	parts := []string{s.link.name, string(s.api), string(s.loop)}
	if s.api == "" {
		parts = []string{s.link.name, "uct", s.test}
	}
	if s.senders > 1 {
		parts = append(parts, fmt.Sprintf("%dto1", s.senders))
	}
	if s.variant != "" && s.link.name == shm.name {
		parts = append(parts, string(s.variant))
	}
	return strings.Join(parts, "/")
}

func (s sweep) name() string { return string(s.peer()) + "/" + s.operation() }

func (s sweep) layoutFor(size int) string {
	for _, l := range s.layouts {
		if size <= l.most {
			return l.name
		}
	}
	return ""
}
