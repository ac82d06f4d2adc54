package ucp_test

import (
	"io"
	"net"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucp/internal/testbed"
)

func TestADialerNamesBothVersions(t *testing.T) {
	for answer, want := range map[string]string{"gouct ucp 5\n": "version 5 .* version 4", "": "version 1 .* version 4"} {
		other, err := net.Listen("tcp", anyPort)
		require.NoError(t, err)
		served := start(func() error {
			c, err := other.Accept()
			if err != nil {
				return err
			}
			_, _ = c.Read(make([]byte, 1000))
			_, _ = io.WriteString(c, answer) // the dialer checks
			return c.Close()
		})
		_, err = ucp.Dial(testbed.Context(t), other.Addr().String())
		require.Regexp(t, want, err.Error())
		require.NoError(t, <-served)
		require.NoError(t, other.Close())
	}
}

func TestAListenerTellsOtherVersionsItsOwn(t *testing.T) {
	l := listen(t, ucp.Config{})
	for greeting, want := range map[string]string{"gouct ucp 1\n": "^\x02\x00{8}.*version 1 .* version 4$", "gouct ucp 5\n": "^gouct ucp 4\n$"} {
		c, err := net.Dial("tcp", l.Addr().String())
		require.NoError(t, err)
		_, err = io.WriteString(c, greeting)
		require.NoError(t, err)
		answer, err := io.ReadAll(c)
		require.NoError(t, err)
		require.Regexp(t, want, string(answer))
		require.NoError(t, c.Close())
	}
}
