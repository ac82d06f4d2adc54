package connections

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/gouct/gouct/internal/testenv"
)

func echoBody(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body) // the client sees either failure
	_, _ = w.Write(body)
}

func (b *bed) httpProgram() (startAt func(address string) server) {
	return b.serverProgram(func(l net.Listener, _ *testenv.Link) {
		require.NoError(b.t, http.Serve(l, http.HandlerFunc(echoBody)))
	})
}

func (b *bed) httpClient() *http.Client {
	return &http.Client{Transport: &http.Transport{DialContext: b.dialFunc(), MaxIdleConnsPerHost: 256}}
}

// post checks one request. net/http never repeats a POST that it has begun to send.
func post(client *http.Client, address string, seed int) error {
	want := data(kib, seed)
	response, err := client.Post("http://"+address, "application/octet-stream", bytes.NewReader(want))
	if err != nil {
		return err
	}
	got, err := io.ReadAll(response.Body)
	return errors.Join(err, same(want, got), response.Body.Close())
}

// While the server is stopped every request dials, and the dials must not then keep
// it from catching up.
func TestHTTPRecoversFromAPauseOfItsServer(t *testing.T) {
	on(t, onSocket|onSHM|onTCP, func(t *testing.T, b *bed) {
		s := b.httpProgram()(anyPort)
		const tick = 10 * time.Millisecond
		perTick := light(40)
		eventually(t, func() error {
			client, ticker := b.httpClient(), time.NewTicker(tick)
			defer client.CloseIdleConnections()
			defer ticker.Stop()
			var requests errgroup.Group
			for ticks := range scaled(50, 500) {
				switch ticks {
				case 10:
					s.Stop()
				case 20:
					s.Resume()
				}
				<-ticker.C
				for i := range perTick {
					requests.Go(func() error { return post(client, s.address, ticks*perTick+i) })
				}
			}
			late, cancel := testenv.Patience(t.Context(), moment)
			defer cancel()
			require.NoError(t, finish(t, requests.Wait))
			return context.Cause(late)
		})
	})
}
