package devxtest

import (
	"bytes"
	"context"
	"encoding/binary"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/internal/rdma/tmh"
	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/ucs"
)

// Run runs the suite, each test on a device from open. Tests of what the device
// lacks check that it is refused.
func Run(t *testing.T, open func(t *testing.T) *devx.Device) {
	for _, test := range []struct {
		name string
		run  func(*testing.T, *Rig)
	}{
		{"SendWriteAndRead", sendWriteAndRead},
		{"KeysCoverExactlyTheirBytes", keysAreExact},
		{"OnDemandPaging", onDemandPaging},
		{"ConnectionOptions", connectionOptions},
		{"Atomics", atomics},
		{"SmallDataArrivesInTheCQE", scatterToCQE},
		{"EventsWakeASleeper", events},
		{"AResetPairIsReused", resetAndReuse},
		{"Datagrams", datagrams},
		{"DeviceMemory", deviceMemory},
		{"TagMatching", tagMatching},
		{"AnObjectInUseStaysOpen", objectInUse},
	} {
		t.Run(test.name, func(t *testing.T) {
			testenv.CheckLeaks(t)
			test.run(t, NewRig(t, open(t)))
		})
	}
}

func sendWriteAndRead(t *testing.T, r *Rig) {
	a, b := r.pair()
	const size = 10_001 // several pages and packets
	from, to := r.random(size), r.random(size)
	r.receive(to)
	a.succeed(send(from))
	c := r.next(&r.rx)
	require.Equal(t, []uint32{size, b.Number(), r.Config.UserIndex}, []uint32{c.Length(), c.QPN(), c.UserIndex()})
	require.Equal(t, from.Bytes, to.Bytes)

	from, back := r.random(size), r.random(size)
	b.succeed(rdma(mlx5hw.OpWrite, from, to.Addr, to.Key))
	b.succeed(rdma(mlx5hw.OpRead, back, to.Addr, to.Key))
	require.Equal(t, from.Bytes, to.Bytes)
	require.Equal(t, from.Bytes, back.Bytes)
}

func keysAreExact(t *testing.T, r *Rig) {
	memory := make([]byte, 300)
	target, one := must(r.PD.Register(memory[101:200], allAccess)), must(r.PD.Register([]byte{1}, 0))
	readOnly := must(r.PD.Register(memory, devx.RemoteRead))
	for _, bad := range []mlx5hw.Data{{Addr: target.Addr - 1, Key: target.Key}, {Addr: target.Addr + 99, Key: target.Key}, whole(readOnly)} {
		a, _ := r.pair()
		a.write(one, target.Addr, target.Key)
		a.write(one, target.Addr+98, target.Key)
		c := a.do(rdma(mlx5hw.OpWrite, one, bad.Addr, bad.Key))
		require.Equal(t, mlx5hw.SyndromeRemoteAccess, c.Syndrome(), "%v", c.CQE)
	}
	want := make([]byte, 300)
	want[101], want[199] = 1, 1
	require.Equal(t, want, memory)
}

func atomics(t *testing.T, r *Rig) {
	caps := r.Caps().Atomics
	if !caps.Plain {
		t.Skip("the device has no atomics")
	}
	var replyOrder binary.ByteOrder = binary.NativeEndian
	if caps.BigEndian64 {
		replyOrder = binary.BigEndian
	}
	a, _ := r.pair()
	target, reply := r.random(8), r.random(8)
	binary.NativeEndian.PutUint64(target.Bytes, 0x01020304_050607ff)
	atomic := func(size uint32, operands func(w *mlx5hw.WQE) mlx5hw.Opcode) {
		a.succeed(func(w *mlx5hw.WQE) mlx5hw.Opcode {
			w.Remote(target.Addr, target.Key)
			op := operands(w)
			w.Data(mlx5hw.Data{Addr: reply.Addr, Length: size, Key: reply.Key})
			return op
		})
	}
	atomic(8, func(w *mlx5hw.WQE) mlx5hw.Opcode { return w.FetchAdd(1) })
	require.Equal(t, uint64(0x01020304_050607ff), replyOrder.Uint64(reply.Bytes))
	require.Equal(t, uint64(0x01020304_05060800), binary.NativeEndian.Uint64(target.Bytes))
	if caps.Masked32 {
		atomic(4, func(w *mlx5hw.WQE) mlx5hw.Opcode { return w.MaskedAdd(4, 2, 0) })
		require.Equal(t, uint32(0x05060800), binary.BigEndian.Uint32(reply.Bytes))
		require.Equal(t, uint64(0x01020304_05060802), binary.NativeEndian.Uint64(target.Bytes))
	}
}

func scatterToCQE(t *testing.T, r *Rig) {
	r.Config.ScatterRecv, r.Config.ScatterSend = true, true
	a, _ := r.pair()
	message, short := r.random(64), r.random(32) // what the rig's two sizes of CQE hold
	r.receive(r.random(64))
	a.succeed(send(message))
	require.Equal(t, message.Bytes, r.next(&r.rx).payload)
	require.Equal(t, message.Bytes[:32], a.succeed(rdma(mlx5hw.OpRead, short, message.Addr, message.Key)).payload)
}

func events(t *testing.T, r *Rig) {
	const completed, drained = 0x1122334455667788, 2
	a, b := r.pair()
	channel := must(r.OpenEvents())
	require.NoError(t, channel.SubscribeCQ(r.Config.RecvCQ, devx.EventCompletion, completed))
	require.NoError(t, channel.SubscribeQP(b.QP, devx.EventLastWQE, drained))
	require.NoError(t, channel.SubscribePorts(3))
	require.ErrorIs(t, channel.SubscribeCQ(nil, devx.EventCompletion, 4), ucs.ErrInvalid)
	require.ErrorIs(t, channel.SubscribeQP(nil, devx.EventLastWQE, 4), ucs.ErrInvalid)
	require.Zero(t, testing.AllocsPerRun(10, func() {
		if _, ok, err := channel.Poll(); ok || err != nil {
			t.Errorf("a quiet channel gave %v, %v", ok, err)
		}
	}))
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := channel.Wait(ended)
	require.ErrorIs(t, err, context.Canceled)

	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	buffer := r.random(100)
	for range 6 { // more than the two bits of the arming sequence count
		r.receive(buffer)
		r.rx.Arm(false)
		a.succeed(send(r.random(100)))
		require.Equal(t, uint64(completed), must(channel.Wait(ctx)))
		r.rx.EventRead()
		r.next(&r.rx)
	}
	require.NoError(t, b.Fail())
	require.Equal(t, uint64(drained), must(channel.Wait(ctx)))

	woken := make(chan error)
	go func() { _, err := channel.Wait(ctx); woken <- err }()
	require.NoError(t, channel.Close())
	require.ErrorIs(t, <-woken, ucs.ErrClosed)
}

func resetAndReuse(t *testing.T, r *Rig) {
	a, b := r.pair()
	for range 2 {
		status := must(a.Query())
		require.Equal(t, devx.StateReady, status.State)
		require.Equal(t, b.Number(), status.RemoteQPN)
		from, to := r.random(100), r.random(100)
		a.write(from, to.Addr, to.Key)
		require.Equal(t, from.Bytes, to.Bytes)

		require.NoError(t, a.Fail())
		require.Equal(t, devx.StateError, must(a.Query()).State)
		require.Equal(t, mlx5hw.SyndromeFlushed, a.do(send(from)).Syndrome())
		require.NoError(t, a.Reset())
		require.NoError(t, b.Reset())
		require.Equal(t, devx.StateInit, must(a.Query()).State)
		a = r.sender(a.QP)
		r.Connect(a.QP, b.QP)
	}
}

func datagrams(t *testing.T, r *Rig) {
	const qkey, header = 0x1ee7, 40
	cfg := r.Config
	cfg.SRQ, cfg.RecvEntries = nil, 1
	a, b := r.sender(must(r.PD.CreateUD(cfg, qkey))), must(r.PD.CreateUD(cfg, qkey))
	from, to := r.random(500), r.random(header+500)
	receives := mlx5hw.NewRecvQueue(mlx5hw.Ring(b.Recv))
	receives.Post(whole(to))
	receives.Ring()

	path := must(cfg.Local.PathTo(cfg.Local.Address))
	var mac [6]byte
	if cfg.Local.Address.LID == 0 {
		mac = must(r.PD.ResolveMAC(path.Route))
	}
	av := mlx5hw.DestinationOf(path.Route, cfg.Local.GID.Type, mac).Encode()
	av.SetTarget(b.Number(), qkey)
	a.succeed(func(w *mlx5hw.WQE) mlx5hw.Opcode {
		w.Address(&av)
		return send(from)(w)
	})
	require.Equal(t, a.Number(), r.next(&r.rx).Source().QPN)
	require.Equal(t, from.Bytes, to.Bytes[header:])
}

func deviceMemory(t *testing.T, r *Rig) {
	memory, err := r.PD.AllocDeviceMemory(1000)
	if r.Caps().DeviceMemory == 0 {
		require.ErrorIs(t, err, ucs.ErrInvalid)
		return
	}
	require.NoError(t, err)
	a, _ := r.pair()
	message, to := r.random(len(memory.Bytes)), r.random(len(memory.Bytes))
	mlx5hw.WriteDeviceMemory(memory.Bytes, nil, message.Bytes)
	r.receive(to)
	a.succeed(send(memory))
	r.next(&r.rx)
	require.Equal(t, message.Bytes, to.Bytes)
	require.NoError(t, memory.Close())
}

func tagMatching(t *testing.T, r *Rig) {
	cfg := r.Config
	xrq, err := r.PD.CreateXRQ(devx.SRQConfig{Entries: 16}, 8, cfg.RecvCQ)
	if r.Caps().MaxTags == 0 {
		require.ErrorIs(t, err, ucs.ErrInvalid)
		return
	}
	require.NoError(t, err)
	r.receives = mlx5hw.NewSharedQueue(mlx5hw.Ring(xrq.Ring))
	commands := r.sender(must(r.PD.CreateCommandQP(xrq, cfg.Local, cfg.UAR, 64, 1)))
	cfg.SRQ = xrq
	a := r.sender(must(r.PD.CreateRC(cfg)))
	cfg.SendBlocks = 0
	r.Connect(a.QP, must(r.PD.CreateRC(cfg)))

	const tag = 0x0123456789abcdef
	from, to, fin := r.random(5000), r.random(5000), r.random(64)
	r.receive(fin)
	commands.post(0, func(w *mlx5hw.WQE) mlx5hw.Opcode {
		w.TagList(mlx5hw.ListOp{Action: mlx5hw.ListAppend, Signaled: true, Counted: true, Index: 1, Tag: tag, Mask: ^uint64(0), Buffer: whole(to)})
		return mlx5hw.OpTagList
	})
	require.Equal(t, mlx5hw.TagAppended, r.next(&r.rx).TagEvent())

	data := whole(from)
	request := tmh.Source{Addr: data.Addr, Key: data.Key, Length: data.Length}.Append(tmh.Header{Op: tmh.Rendezvous, Context: 7, Tag: tag}.Append(nil))
	a.succeed(func(w *mlx5hw.WQE) mlx5hw.Opcode {
		w.Inline(request[:])
		return mlx5hw.OpSend
	})
	seen := []mlx5hw.TagEvent{r.next(&r.rx).TagEvent(), r.next(&r.rx).TagEvent(), r.next(&r.rx).TagEvent()}
	require.ElementsMatch(t, []mlx5hw.TagEvent{mlx5hw.TagConsumed, mlx5hw.TagExpected, mlx5hw.TagUntagged}, seen)
	require.True(t, bytes.Equal(from.Bytes, to.Bytes), "the device did not fetch the data")
	require.Equal(t, tmh.Header{Op: tmh.Fin, Context: 7, Tag: tag}, tmh.ParseHeader(fin.Bytes))
}

func objectInUse(t *testing.T, r *Rig) {
	a, b := r.pair()
	var refusal *devx.Error
	require.ErrorAs(t, r.Config.SendCQ.Close(), &refusal)
	require.Equal(t, "destroy CQ", refusal.Step)
	from, to := r.random(8), r.random(8)
	a.write(from, to.Addr, to.Key)

	require.NoError(t, a.Close())
	require.NoError(t, b.Close())
	require.NoError(t, r.Config.SendCQ.Close())
	require.NoError(t, a.Close(), "closing again")
	require.ErrorIs(t, a.Fail(), ucs.ErrClosed)
	_, err := r.PD.CreateRC(r.Config)
	require.ErrorIs(t, err, ucs.ErrClosed)
}
