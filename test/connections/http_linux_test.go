package connections

import (
	"bytes"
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
		client := b.httpClient()
		const perTick, tick = 40, 10 * time.Millisecond
		ticker := time.NewTicker(tick)
		defer ticker.Stop()
		var requests errgroup.Group
		for ticks := range scaled(80, 500) {
			switch ticks {
			case 20:
				s.Stop()
			case 30:
				s.Resume()
			}
			<-ticker.C
			for i := range perTick {
				requests.Go(func() error { return post(client, s.address, ticks*perTick+i) })
			}
		}
		require.NoError(t, within(t, 3*moment, start(requests.Wait)))
	})
}
