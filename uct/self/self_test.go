package self_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/self"
	"github.com/gouct/gouct/uct/ucttest"
)

func open(ucttest.Side) (*uct.Domain, error) { return self.Transport{}.Open("") }

func TestMain(m *testing.M) {
	ucttest.ServePeer(self.Transport{}.Open)
	m.Run()
}

func TestConformance(t *testing.T) { ucttest.Run(t, ucttest.Subject{Open: open}) }

func TestAnotherProcessIsUnreachable(t *testing.T) {
	p := ucttest.NewPair(t, ucttest.Subject{Open: open})
	other := ucttest.StartPeer(t, ucttest.Subject{Process: &ucttest.Process{}}, 0)
	require.ErrorIs(t, p.Interface.Reachable(other.Address()), ucs.ErrUnreachable)
}

func TestUnknownDeviceIsRefused(t *testing.T) {
	_, err := self.Transport{}.Open("eth0")
	require.ErrorIs(t, err, ucs.ErrInvalid)
}
