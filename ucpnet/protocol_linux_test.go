package ucpnet

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"
)

// Whatever arrives on a side channel is refused, or means just what its bytes say.
func FuzzSideChannel(f *testing.F) {
	f.Add(question{claim, nonce{1, 2}, netip.MustParseAddrPort("127.0.0.1:7"), netip.MustParseAddrPort("[::1]:8")}.encode())
	f.Add(yesAndAgain.encode())
	f.Add([]byte("GET / HTTP/1.1\r\n"))
	f.Fuzz(func(t *testing.T, b []byte) {
		if q, ok := parseQuestion(b); ok {
			require.Equal(t, b[:questionSize], q.encode())
		}
		if a := parseAnswer(b); a != no {
			require.Equal(t, b[:answerSize], a.encode())
			require.Contains(t, []answer{yes, yesAndAgain}, a)
		}
	})
}
