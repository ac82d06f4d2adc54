//go:build linux

package shm

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/ucttest"
)

func TestMain(m *testing.M) {
	ucttest.ServePeer(func(arg string) (*uct.Domain, error) {
		var t Transport
		if err := json.Unmarshal([]byte(arg), &t); err != nil {
			return nil, err
		}
		return t.Open("")
	})
	m.Run()
}

func inProcess(transport Transport) ucttest.Subject {
	return ucttest.Subject{Open: func(ucttest.Side) (*uct.Domain, error) { return transport.Open("") }}
}

func acrossProcesses(t testing.TB, transport Transport) ucttest.Subject {
	arg, err := json.Marshal(transport)
	require.NoError(t, err)
	s := inProcess(transport)
	s.Process = &ucttest.Process{Arg: string(arg)}
	return s
}

func TestConformanceInOneProcess(t *testing.T) { ucttest.Run(t, inProcess(Transport{})) }

func TestConformanceAcrossProcesses(t *testing.T) { ucttest.Run(t, acrossProcesses(t, Transport{})) }

func TestConformanceWithoutCrossMemory(t *testing.T) {
	ucttest.Run(t, inProcess(Transport{NoCrossMemory: true}))
}
