package ucpprom_test

import (
	"io"
	"net"
	"net/http/httptest"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucpnet"
	"github.com/gouct/gouct/ucpprom"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/tcp"
)

func TestAScrapeShowsWhatWasServed(t *testing.T) {
	ctx := t.Context()
	l, err := ucp.Listen("127.0.0.1:0")
	require.NoError(t, err)
	d := &ucp.Dialer{Config: ucp.Config{Transports: []uct.Transport{tcp.Transport{}}}}
	client, err := d.Dial(ctx, l.Addr().String())
	require.NoError(t, err)
	server, err := l.AcceptConn(ctx)
	require.NoError(t, err)
	memory, err := ucp.Register(make([]byte, 1000), ucp.RemoteAll)
	require.NoError(t, err)
	key, err := server.Share(ctx, memory)
	require.NoError(t, err)
	remote, err := client.Open(ctx, key)
	require.NoError(t, err)
	require.NoError(t, remote.Get(ctx, make([]byte, 700), 0))
	_, err = client.Write([]byte("hello"))
	require.NoError(t, err)
	_, err = io.ReadFull(server, make([]byte, 5))
	require.NoError(t, err)
	require.NoError(t, l.Close())
	_, err = d.Dial(ctx, l.Addr().String())
	require.Error(t, err)

	plain, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	var upstream ucpnet.Dialer
	_, err = upstream.Dial("tcp", plain.Addr().String())
	require.NoError(t, err)

	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(ucpprom.NewCollector("server", l), ucpprom.NewCollector("client", d), ucpprom.NewCollector("upstream", &upstream))
	page := httptest.NewRecorder()
	promhttp.HandlerFor(registry, promhttp.HandlerOpts{}).ServeHTTP(page, httptest.NewRequest("GET", "/", nil))
	for _, line := range []string{
		`gouct_open_connections{source="server",transport="tcp"} 1`,
		`gouct_bytes_total{kind="served_get",source="server",transport="tcp"} 700`,
		`gouct_bytes_total{kind="read",source="server",transport="tcp"} 5`,
		`gouct_operations_total{kind="got",source="client",transport="tcp"} 1`,
		`gouct_failures_total{reason="refused",source="client",stage="connecting"} 1`,
		`gouct_fallbacks_total{reason="plain_peer",source="upstream",transport="shm or rdma"} 1`,
	} {
		require.Contains(t, page.Body.String(), line+"\n")
	}
	problems, err := testutil.GatherAndLint(registry)
	require.NoError(t, err)
	require.Empty(t, problems)
}
