package ucp_test

import (
	"bytes"
	"errors"
	"io"
	"net"
	"net/http"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/nettest"

	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucp/internal/testbed"
)

func TestConnIsANetConn(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		config := on(bed, ucp.Config{})
		d, l := &ucp.Dialer{Config: config}, listen(t, config)
		nettest.TestConn(t, func() (c1, c2 net.Conn, stop func(), err error) {
			if c1, err = d.Dial(testbed.Context(t), l.Addr().String()); err != nil {
				return nil, nil, nil, err
			}
			c2, err = l.Accept()
			return c1, c2, func() { assert.NoError(t, errors.Join(c1.Close(), c2.Close())) }, err
		})
	})
}

func TestCloseWriteLeavesTheOtherDirectionOpen(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		client, server := pair(t, on(bed, ucp.Config{}))
		want := testbed.Bytes(3<<20, 1)
		served := start(func() error {
			request, err := io.ReadAll(server)
			if err == nil {
				_, err = server.Write(request)
			}
			return errors.Join(err, server.Close())
		})
		_, err := client.Write(want)
		require.NoError(t, errors.Join(err, client.CloseWrite()))
		got, err := io.ReadAll(client)
		require.NoError(t, errors.Join(err, <-served))
		testbed.SameBytes(t, want, got)
	})
}

func TestAWriteThatTimesOutCountsWhatWasSent(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		client, server := pair(t, on(bed, ucp.Config{Window: 64 << 10}))
		want := testbed.Bytes(1<<20, 1)
		require.NoError(t, client.SetWriteDeadline(time.Now().Add(30*time.Millisecond)))
		n, err := client.Write(want)
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		require.NoError(t, client.CloseWrite())
		got, err := io.ReadAll(server)
		require.NoError(t, err)
		testbed.SameBytes(t, want[:n], got)
	})
}

func TestWhatWasWrittenJustBeforeCloseArrives(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		config := on(bed, ucp.Config{})
		d, l := &ucp.Dialer{Config: config}, listen(t, config)
		connect(t, d, l) // keeps the dialer's transport open
		for i := range 40 {
			want := testbed.Bytes(1+i*500, uint64(i))
			client, err := d.Dial(testbed.Context(t), l.Addr().String())
			require.NoError(t, err)
			_, err = client.Write(want)
			require.NoError(t, errors.Join(err, client.Close()))
			server, err := l.Accept()
			require.NoError(t, err)
			got, err := io.ReadAll(server)
			require.NoError(t, errors.Join(err, server.Close()))
			testbed.SameBytes(t, want, got)
		}
	})
}

func TestUnmodifiedHTTPRunsOverIt(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		config := on(bed, ucp.Config{})
		l := listen(t, config)
		server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			_, _ = w.Write(body)
		})}
		served := start(func() error { return server.Serve(l) })
		client := &http.Client{Transport: &http.Transport{DialContext: (&ucp.Dialer{Config: config}).DialContext}}
		var callers sync.WaitGroup
		for caller := range 8 {
			callers.Go(func() {
				for i := range 16 {
					want := testbed.Bytes(3<<i, uint64(caller))
					response, err := client.Post("http://"+l.Addr().String(), "", bytes.NewReader(want))
					if !assert.NoError(t, err) {
						return
					}
					got, err := io.ReadAll(response.Body)
					assert.NoError(t, errors.Join(err, response.Body.Close()))
					assert.True(t, bytes.Equal(want, got))
				}
			})
		}
		callers.Wait()
		client.CloseIdleConnections()
		require.NoError(t, server.Shutdown(testbed.Context(t)))
		require.ErrorIs(t, <-served, http.ErrServerClosed)
	})
}
