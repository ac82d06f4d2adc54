// Pingpong bounces messages over an RC connection, with package ibv. The other
// end is another pingpong, or rdma-core's ibv_rc_pingpong:
//
//	ibv_rc_pingpong -g GID_INDEX    # on the server; leave out -g on InfiniBand
//	go run ./examples/pingpong HOST # without HOST, this is the server
package main

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"time"

	"github.com/gouct/gouct/ibv"
)

// These are ibv_rc_pingpong's defaults.
const (
	tcpPort = "18515"
	size    = 4096
	mtu     = ibv.MTU1024
)

func main() {
	device := flag.String("d", "", "RDMA device (default: the first with an active port)")
	rounds := flag.Int("n", 1000, "round trips")
	flag.Parse()
	log.SetFlags(0)

	dev := must(ibv.Open(*device))
	defer func() { check(dev.Close()) }() // closes all that is made below
	port := must(dev.Port(0, ibv.PortOptions{MTU: mtu}))
	pd := must(dev.AllocPD())
	cq := must(dev.CreateCQ(ibv.CQConfig{}))
	qp := must(pd.CreateQP(ibv.QPConfig{Port: port, SendCQ: cq, SignalAll: true}))
	fmt.Println(dev.Name(), port)

	buf := make([]byte, 2*size)
	mr := must(pd.Register(buf, ibv.LocalWrite))
	out, in := buf[:size], buf[size:]
	recv := ibv.RecvWR{SGL: []ibv.SGE{mr.SGE(in)}}
	send := ibv.SendWR{SGL: []ibv.SGE{mr.SGE(out)}}
	must(qp.PostRecv(recv))
	host := flag.Arg(0)
	connect(qp, host)

	start := time.Now()
	for round := range *rounds {
		if host == "" { // echo
			await(cq, 1+min(round, 1)) // the message, and the last echo's completion
			copy(out, in)
			must(qp.PostRecv(recv))
			must(qp.PostSend(send))
			continue
		}
		copy(out[1:], fmt.Sprint("message ", round)) // ibv_rc_pingpong -c wants byte 0 to be 0
		must(qp.PostSend(send))
		await(cq, 2) // the send's completion, and the echo
		if !bytes.Equal(in, out) {
			log.Fatalf("echo %d differs", round)
		}
		must(qp.PostRecv(recv))
	}
	if host == "" && *rounds > 0 {
		await(cq, 1)
	}
	fmt.Printf("%d round trips of %d bytes in %v\n", *rounds, size, time.Since(start))
}

// await sleeps until n more requests have completed.
func await(cq *ibv.CQ, n int) {
	var wc [1]ibv.WC
	for range n {
		must(cq.Wait(context.Background(), wc[:]))
		check(wc[0].Err())
	}
}

// connect swaps addresses over TCP, in ibv_rc_pingpong's format. Two Go programs
// would send qp.Address().Bytes() instead.
func connect(qp *ibv.QP, host string) {
	const format = "%04x:%06x:%06x:%032x\x00"
	local := qp.Address()
	if local.Port.Type == ibv.GIDInfiniBand {
		local.Port.GID = ibv.GID{} // the LID is enough
	}
	mine := fmt.Appendf(nil, format, local.Port.LID, local.QPN, local.PSN, local.Port.GID[:])

	var conn net.Conn
	if host == "" {
		listener := must(net.Listen("tcp", ":"+tcpPort))
		conn = must(listener.Accept())
		check(listener.Close())
	} else {
		conn = must(net.Dial("tcp", net.JoinHostPort(host, tcpPort)))
		must(conn.Write(mine))
	}
	theirs := make([]byte, len(mine))
	must(io.ReadFull(conn, theirs))
	remote, gid := local, []byte{} // what the format lacks is taken to match
	must(fmt.Sscanf(string(theirs), format, &remote.Port.LID, &remote.QPN, &remote.PSN, &gid))
	copy(remote.Port.GID[:], gid)
	check(qp.Connect(remote))

	done := []byte("done\x00")
	if host == "" {
		must(conn.Write(mine))
		must(io.ReadFull(conn, done))
	} else {
		must(conn.Write(done))
	}
	check(conn.Close())
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
