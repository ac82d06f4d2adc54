//go:build guest || card

package mlx5

import (
	"bytes"
	"crypto/rand"
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/test/guest"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// testMultiPacket sends tagged and active messages of many packets, enough to use every
// receive buffer more than once.
func testMultiPacket(t *testing.T, device string) {
	multiPacket := transport
	multiPacket.MultiPacket = true
	domain, worker := must(multiPacket.Open(device))(t), must(uct.NewWorker())(t)
	defer func() { require.NoError(t, errors.Join(worker.Close(), domain.Close())) }()
	iface, err := domain.OpenInterface(worker, uct.InterfaceConfig{})
	if guest.Inside() && device > "mlx5_1:1" { // the models without DEVX
		require.ErrorIs(t, err, errors.ErrUnsupported)
		require.ErrorContains(t, err, "without DEVX")
		return
	}
	if !guest.Inside() && errors.Is(err, errors.ErrUnsupported) {
		t.Skip(err)
	}
	require.NoError(t, err)

	var got [][]byte
	record := func(m uct.Message) { got = append(got, bytes.Clone(m.Data)) }
	require.NoError(t, iface.SetHandler(0, record))
	require.NoError(t, iface.SetTagHandlers(uct.TagHandlers{Eager: func(_ uct.TagEnvelope, m uct.Message) { record(m) }}))
	ep := must(iface.NewEndpoint(uct.EndpointConfig{}))(t)
	require.NoError(t, ep.Connect(must(iface.Connect(ep.Address(), uct.EndpointConfig{}))(t).Address()))

	attr := iface.Attributes()
	source := must(domain.Allocate(attr.Tag.MaxZcopy, 0))(t)
	_, _ = rand.Read(source.Bytes()) // never fails
	for i := range 60 {
		tagged, active := source.Bytes()[i*i:], source.Bytes()[i*i:attr.Am.MaxZcopy]
		var sent ucs.Completion
		require.NoError(t, ep.TagZcopy(1, 0, []uct.IOV{{Buf: tagged, Region: source}}, nil))
		require.NoError(t, ep.AmZcopy(0, nil, []uct.IOV{{Buf: active, Region: source}}, &sent))
		require.NoError(t, worker.ProgressUntil(t.Context(), func() bool { return len(got) == 2 && sent.Pending() == 0 || ep.Err() != nil }))
		require.Equal(t, [][]byte{tagged, active}, got)
		got = nil
	}
}
