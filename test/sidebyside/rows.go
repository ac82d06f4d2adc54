package main

import (
	"fmt"
	"strings"
)

// A link is a transport, as each program is told to use it.
type link struct {
	name string
	// ours are uct_perf's flags. ucx are ucx_perftest's for a UCT test, and tls
	// is its UCX_TLS for a UCP test.
	ours, ucx, tls string
	// veth puts the two processes in namespaces of their own.
	veth bool
	// secure is tcp with TLS.
	secure bool
	// model runs uct_perf as its own peer, on the software ConnectX.
	model bool
}

var (
	shm = link{name: "shm", ours: "-x shm", ucx: "-x posix -d memory", tls: "posix,cma"}
	cma = link{name: "shm", ours: "-x shm", ucx: "-x cma -d memory"}
	tcp = link{name: "tcp", ours: "-x tcp -d lo", ucx: "-x tcp -d lo", tls: "tcp"}
	xdp = link{name: "ud_xdp", ours: "-x ud_xdp -d " + vethName, ucx: "-x tcp -d " + vethName, veth: true}
	tls = link{name: "tls", secure: true}
	dc  = link{name: "dc_mlx5", ours: "-l -x dc_mlx5 -d sim", model: true}
	rc  = link{name: "rc_mlx5", ours: "-l -x rc_mlx5 -d sim", model: true}
)

// A variant changes what one of the programs is given.
type variant string

const (
	// goMemory gives uct_perf ordinary slices.
	goMemory variant = "go-memory"
	// tunedUCX gives UCX the largest TCP segments.
	tunedUCX variant = "tuned-ucx"
	// ownCopies puts copies within one process in the place of UCX.
	ownCopies variant = "copies"
)

// A row is one comparison.
type row struct {
	link       link
	test       string
	layout     string
	size       int
	iterations int
	// near and far are the ratios to reach, by where the two CPUs are.
	near, far float64
	variant   variant
}

const mib = 1 << 20

var rows = []row{
	{shm, "am_lat", "short", 8, 400_000, 1.25, 1.25, ""},
	{shm, "am_lat", "bcopy", 256, 400_000, 1.25, 1.25, ""},
	{shm, "am_bw", "short", 8, 3_000_000, 1.5, 2, ""},
	{shm, "am_bw", "short", 64, 3_000_000, 1.5, 2, ""},
	{shm, "am_bw", "bcopy", 1024, 2_000_000, 1.5, 2, ""},
	{shm, "am_bw", "bcopy", 4096, 1_000_000, 1, 1, ""},
	{shm, "am_bw", "bcopy", 8192, 500_000, 1, 1, ""},
	{shm, "put_lat", "short", 8, 500_000, 0.95, 0.95, ""},
	{shm, "put_bw", "short", 8, 5_000_000, 0.95, 0.95, ""},
	{shm, "get", "bcopy", 4096, 2_000_000, 0.95, 0.95, ""},
	{shm, "fadd", "short", 8, 3_000_000, 1, 1, ""},
	{cma, "get", "zcopy", mib, 2000, 2, 2, ""},
	{cma, "get", "zcopy", mib, 2000, 1, 1, goMemory},
	{shm, "tag_lat", "", 8, 400_000, 1.25, 1.25, ""},
	{shm, "ucp_am_lat", "", 8, 400_000, 1.25, 1.25, ""},
	{shm, "tag_bw", "", 8, 3_000_000, 1.5, 2, ""},
	{shm, "tag_bw", "", 1024, 1_000_000, 1.5, 2, ""},
	{shm, "tag_bw", "", 64 << 10, 30_000, 2, 2, ""},
	{shm, "tag_bw", "", 64 << 10, 30_000, 1, 1, goMemory},
	{shm, "tag_bw", "", mib, 2000, 2, 2, ""},
	{shm, "tag_bw", "", mib, 2000, 1, 1, goMemory},
	{shm, "ucp_am_bw", "", 4 * mib, 400, 1, 1, goMemory},
	{shm, blocksTest, "", 16 << 10, 32 * blockCount, 0.9, 0.9, ownCopies},
	{shm, blocksTest, "", 128 << 10, 4 * blockCount, 0.9, 0.9, ownCopies},
	{tcp, "am_lat", "short", 8, 20_000, 0.95, 0.95, ""},
	{tcp, "am_bw", "short", 8, 100_000, 10, 10, ""},
	{tcp, "am_bw", "bcopy", 8000, 40_000, 2, 2, ""},
	{tcp, "tag_bw", "", 8, 100_000, 10, 10, ""},
	{tcp, "tag_bw", "", mib, 500, 3, 3, ""},
	{tcp, "tag_bw", "", mib, 1000, 0.95, 0.95, tunedUCX},
	{tcp, "ucp_get", "", mib, 500, 3, 3, ""},
	{tcp, "ucp_get", "", mib, 1000, 0.95, 0.95, tunedUCX},
	{tcp, blocksTest, "", 16 << 10, 6 * blockCount, 2, 2, ""},
	{tcp, blocksTest, "", 16 << 10, 6 * blockCount, 1, 1, tunedUCX},
	{tcp, blocksTest, "", 128 << 10, blockCount, 2, 2, ""},
	{tcp, blocksTest, "", 128 << 10, 2 * blockCount, 1, 1, tunedUCX},
	{xdp, "am_lat", "short", 8, 20_000, 2, 2, ""},
	{xdp, "am_bw", "short", 8, 100_000, 2, 2, ""},
	{xdp, "put_bw", "zcopy", mib, 300, 0.5, 0.5, ""},
}

// curve returns the rows of one line of a plot.
func curve(l link, test string) (points []row) {
	for _, size := range []int{8, 64, 512, 4 << 10, 16 << 10, 64 << 10, 256 << 10, mib} {
		points = append(points, row{link: l, test: test, size: size, iterations: int(100e6 / roughly(l, size))})
	}
	return points
}

// roughly returns about how many nanoseconds UCX takes for a message.
func roughly(l link, size int) float64 {
	if l.name == shm.name {
		return 400 + 0.06*float64(size)
	}
	return 8000 + 0.7*float64(size)
}

func (r row) name() string {
	return strings.TrimSuffix(fmt.Sprintf("%s/%s/%s/%s", r.link.name, r.test, sizeName(r.size), r.variant), "/")
}

func sizeName(n int) string {
	switch {
	case n%mib == 0:
		return fmt.Sprintf("%dM", n/mib)
	case n%1024 == 0:
		return fmt.Sprintf("%dK", n/1024)
	}
	return fmt.Sprint(n)
}

// isUCP reports whether the test is of the protocol layer, which has no layouts.
func (r row) isUCP() bool { return r.layout == "" }

// flags returns what both programs are given. Their default warm-up is a count, and so
// far too short for small messages, and longer than the test for large ones.
func (r row) flags() []string {
	flags := strings.Fields(fmt.Sprintf("-t %s -s %d -n %d -w %d -f -v", r.test, r.size, r.iterations, r.iterations/2))
	if r.isUCP() {
		return flags
	}
	return append(flags, "-D", r.layout)
}

func (r row) ours(path string) program {
	if r.scattered() {
		return r.forOurs(program{path: path, args: r.ourBlockFlags()})
	}
	return r.forOurs(program{path: path, args: r.flags()})
}

func (r row) ucx(path string) program {
	if r.scattered() {
		return r.forUCX(program{path: path, args: r.ucxBlockFlags()})
	}
	return r.forUCX(program{path: path, args: r.flags()})
}

// forOurs tells uct_perf the row's link and variant.
func (r row) forOurs(p program) program {
	p.args = append(p.args, strings.Fields(r.link.ours)...)
	if r.variant == goMemory {
		p.args = append(p.args, "--go-memory")
	}
	return p
}

// forUCX does the same for ucx_perftest.
func (r row) forUCX(p program) program {
	if r.isUCP() {
		p.env = []string{"UCX_TLS=" + r.link.tls, "UCX_NET_DEVICES=lo"}
	} else {
		p.args = append(p.args, strings.Fields(r.link.ucx)...)
		// Its memory hooks take 0.4 s to set up, and only UCP has a use for them.
		p.env = []string{"UCX_MEM_EVENTS=no"}
	}
	if r.variant == tunedUCX {
		p.env = append(p.env, "UCX_TCP_TX_SEG_SIZE=1m", "UCX_TCP_RX_SEG_SIZE=1m")
	}
	return p
}
