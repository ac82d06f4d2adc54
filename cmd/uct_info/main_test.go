package main

import (
	"encoding/json"
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/catalog"
)

func TestJSONGivesLimits(t *testing.T) {
	testenv.CheckLeaks(t)
	var out strings.Builder
	require.NoError(t, run([]string{"--json", "-x", "SELF"}, &out))
	var m machine
	require.NoError(t, json.Unmarshal([]byte(out.String()), &m))
	require.Len(t, m.Transports, 1)
	self := m.Transports[0].Devices[0]
	require.Equal(t, "memory", self.Name)
	require.Positive(t, self.Abilities.Am.MaxShort)
	require.Contains(t, self.Abilities.Atomic64, "cswap")
}

func TestTagOffloadIsListedWhereItCanExist(t *testing.T) {
	testenv.CheckLeaks(t)
	for name, listed := range map[string]bool{"rc_mlx5": true, "self": false} {
		var out strings.Builder
		require.NoError(t, run([]string{"-x", name}, &out))
		require.Equal(t, listed, strings.Contains(out.String(), " 63 receives; short "), out.String())
	}
}

// broken has a device that is known not to work, and one that fails to open.
type broken struct{ uct.Transport }

func (broken) Capabilities() uct.Capabilities   { return uct.Capabilities{} }
func (broken) Name() string                     { return "broken" }
func (broken) Open(string) (*uct.Domain, error) { return nil, errors.New("permission denied") }
func (broken) Devices() ([]uct.Device, error) {
	return []uct.Device{{Name: "a", Unusable: errors.New("the port is down")}, {Name: "b", Model: true}}, nil
}

type absent struct{ broken }

func (absent) Devices() ([]uct.Device, error) { return nil, nil }

func TestTextSaysWhyADeviceIsUnusable(t *testing.T) {
	self, err := catalog.Find("self")
	require.NoError(t, err)
	text := survey([]uct.Transport{broken{}, absent{}, self}).String()
	require.Regexp(t, `broken/a\n  unusable: +the port is down\n`, text)
	require.Regexp(t, `broken/b\n  model: .*\n  unusable: +permission denied\n`, text)
	require.Regexp(t, `broken\n  unusable: +this machine has no device`, text)
	require.Regexp(t, `self/memory\n.*\n  am: +short \d+`, text)
}

func TestByteCountsAreExact(t *testing.T) {
	for n, want := range map[int]string{0: "0 B", 8256: "8256 B", 8192: "8 KiB", 1 << 30: "1 GiB", 1 << 62: "unlimited"} {
		require.Equal(t, want, byteCount(n))
	}
}
