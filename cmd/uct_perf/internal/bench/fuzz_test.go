package bench

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// openSmall keeps whatever a fuzzer asks for inside this process, small and brief.
func openSmall(ctx context.Context, p *Params, r role) (side, error) {
	if err := p.Check(); err != nil {
		return nil, err
	}
	if max(p.Size(), p.Stride*len(p.Sizes)) > 64<<10 || p.Window() > 64 || p.Threads > 2 {
		return nil, errors.New("too large")
	}
	p.Transport, p.Timeout = "self", time.Millisecond
	return openSide(ctx, p, r)
}

// against runs one end of a control connection, whose other end sends lines in
// turn: each once it has had a line, or the turn has been passed up.
func against(lines []string, end func(net.Conn)) {
	ours, theirs := net.Pipe()
	heard := make(chan struct{}, len(lines)) // some lines have two answers, and some none
	var peer sync.WaitGroup
	peer.Go(func() {
		defer close(heard)
		for in := json.NewDecoder(theirs); in.Decode(new(json.RawMessage)) == nil; {
			select {
			case heard <- struct{}{}:
			default:
			}
		}
	})
	peer.Go(func() {
		for _, line := range lines {
			if _, err := io.WriteString(theirs, line+"\n"); err != nil {
				break
			}
			select {
			case <-heard:
			case <-time.After(time.Millisecond):
			}
		}
		_ = theirs.Close()
	})
	end(ours)
	peer.Wait()
}

// ownPeer takes its own address and key, whatever the control messages say, since
// a fuzzer could never make up good ones.
type ownPeer struct {
	side
	key []byte
}

func openOwnPeer(ctx context.Context, p *Params, _ role) (side, error) {
	s, err := openSmall(ctx, p, loopback)
	return &ownPeer{side: s}, err
}

func (s *ownPeer) connect([]byte) (_ []byte, err error) {
	s.key, err = s.side.connect(s.address())
	return s.key, err
}

func (s *ownPeer) aim([]byte) error { return s.side.aim(s.key) }

// Whatever a client says, the server neither panics nor outlives the connection.
func FuzzServerControl(f *testing.F) {
	for _, test := range Tests {
		p := Defaults()
		p.Test, p.Transport, p.Verify = test, "self", test.window == 1
		proposal, err := json.Marshal(message{Params: &p, Address: []byte("address")})
		require.NoError(f, err)
		f.Add(string(proposal), `{"Key":"a2V5"}`, `{"Round":3}`, `{}`, `{"End":true}`, `{"Bye":true}`, true)
	}
	f.Add(`{"Params":{"Test":"tag_bw","Sizes":[0,0],"Stride":9,"AmWindow":1,"Timeout":1}}`, `null`, `{"Round":0}`, `[]`, `{"Failure":"x"}`, "", false)
	f.Fuzz(func(t *testing.T, a, b, c, d, e, g string, connects bool) {
		sv := Server{open: openSmall}
		if connects {
			sv.open = openOwnPeer
		}
		against([]string{a, b, c, d, e, g}, func(conn net.Conn) {
			control := newControl(conn, "client")
			control.patience = 0
			_ = sv.serve(control)
		})
	})
}

// Whatever a server says, the client does neither, and reports no result that it
// has not measured.
func FuzzClientControl(f *testing.F) {
	f.Add(`{"Hello":"`+greeting+`"}`, `{"Address":"YQ=="}`, `{"Key":"a2V5"}`, `{}`, `{}`, `{}`, uint8(0))
	f.Add(`{"Hello":"`+greeting+`"}`, `{"Refusal":"no"}`, `{"Bye":true}`, `{"Failure":"x"}`, `7`, ``, uint8(12))
	f.Fuzz(func(t *testing.T, a, b, c, d, e, g string, test uint8) {
		against([]string{a, b, c, d, e, g}, func(conn net.Conn) {
			client, err := NewClient(conn, time.Minute)
			if err != nil {
				return
			}
			client.open, client.control.patience = openOwnPeer, 0
			p := params(t, Tests[int(test)%len(Tests)].Name)
			if result, err := client.Run(p, nil); err == nil {
				require.Equal(t, p.Iterations, result.Iterations)
			}
			_ = client.Close()
		})
	})
}
