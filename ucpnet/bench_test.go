package ucpnet_test

import (
	"io"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucpnet"
)

func BenchmarkDialEchoClose(b *testing.B) {
	l, err := ucpnet.Listen("tcp", "127.0.0.1:0")
	require.NoError(b, err)
	defer func() { require.NoError(b, l.Close()) }()
	go func() {
		buf := make([]byte, 100)
		for c, err := l.Accept(); err == nil; c, err = l.Accept() {
			_, _ = io.CopyBuffer(struct{ io.Writer }{c}, struct{ io.Reader }{c}, buf)
			_ = c.Close()
		}
	}()
	address, buf := l.Addr().String(), make([]byte, 100)
	b.ReportAllocs()
	for b.Loop() {
		c, err := ucpnet.Dial("tcp", address)
		require.NoError(b, err)
		_, err = c.Write(buf)
		require.NoError(b, err)
		_, err = io.ReadFull(c, buf)
		require.NoError(b, err)
		require.NoError(b, c.Close())
	}
}
