package rdmacm_test

import (
	"context"
	"fmt"
	"log"

	"github.com/gouct/gouct/ibv"
	"github.com/gouct/gouct/ibv/rdmacm"
)

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}

func ExampleResolve() {
	ctx := context.Background()
	conn := must(rdmacm.Resolve(ctx, "192.0.2.1:7471", rdmacm.Options{}))
	dev := must(ibv.Open(conn.Device()))
	defer func() { _, _ = conn.Close(), dev.Close() }()
	cq := must(dev.CreateCQ(ibv.CQConfig{}))
	qp := must(conn.CreateQP(must(dev.AllocPD()), ibv.QPConfig{SendCQ: cq}))
	must(conn.Connect(ctx, []byte("v1")))

	must(qp.PostSend(ibv.SendWR{Flags: ibv.Signaled, Inline: []byte("hello")}))
	var wc [1]ibv.WC
	must(cq.Wait(ctx, wc[:]))
	fmt.Println(wc[0].Err(), conn.Disconnect(ctx))
}

func ExampleListen() {
	ctx := context.Background()
	listener := must(rdmacm.Listen(ctx, ":7471"))
	conn := must(listener.Next(ctx))
	dev := must(ibv.Open(conn.Device()))
	defer func() { _, _, _ = listener.Close(), conn.Close(), dev.Close() }()
	pd, cq := must(dev.AllocPD()), must(dev.CreateCQ(ibv.CQConfig{}))
	qp := must(conn.CreateQP(pd, ibv.QPConfig{SendCQ: cq}))
	buf := make([]byte, 64)
	mr := must(pd.Register(buf, ibv.LocalWrite))
	must(qp.PostRecv(ibv.RecvWR{SGL: []ibv.SGE{mr.SGE(buf)}}))
	if err := conn.Accept(ctx, nil); err != nil {
		log.Fatal(err)
	}

	var wc [1]ibv.WC
	must(cq.Wait(ctx, wc[:]))
	fmt.Println(wc[0].Err(), string(buf[:wc[0].Len]))
	<-conn.Done()
}
