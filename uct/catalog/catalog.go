// Package catalog lists every transport with its default settings, for programs
// that let their user name one.
package catalog

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/mlx5"
	"github.com/gouct/gouct/uct/self"
	"github.com/gouct/gouct/uct/shm"
	"github.com/gouct/gouct/uct/tcp"
	"github.com/gouct/gouct/uct/verbs"
	"github.com/gouct/gouct/uct/xdp"
)

// All returns the transports. The mlx5 ones have this machine's cards,
// and one model adapter for the process.
func All() []uct.Transport {
	hardware := mlx5.Hardware{Sim: modelOpener(mlx5sim.Config{})}
	return []uct.Transport{
		mlx5.Transport{Hardware: hardware}, verbs.Transport{}, self.Transport{}, shm.Transport{}, tcp.Transport{},
		mlx5.UD{Hardware: hardware}, verbs.UD{}, xdp.Transport{}, mlx5.DC{Hardware: hardware},
	}
}

// models has the process's adapter for each configuration.
var models = struct {
	sync.Mutex
	adapters map[mlx5sim.Config]*mlx5sim.Adapter
}{adapters: map[mlx5sim.Config]*mlx5sim.Adapter{}}

func modelOpener(config mlx5sim.Config) func() (devx.Driver, error) {
	return func() (devx.Driver, error) {
		models.Lock()
		defer models.Unlock()
		if models.adapters[config] == nil {
			adapter, err := mlx5sim.NewFabric(mlx5sim.FabricConfig{}).NewAdapter(config)
			if err != nil {
				return nil, err
			}
			models.adapters[config] = adapter
		}
		return models.adapters[config].Open()
	}
}

// ucxNames are UCX's names for transports that have another here.
var ucxNames = map[string]string{
	"posix": "shm", "sysv": "shm", "cma": "shm", "knem": "shm", "xpmem": "shm", "mm": "shm", "sm": "shm",
	"rc_x": "rc_mlx5", "rc_v": "rc_verbs", "ud_x": "ud_mlx5", "ud_v": "ud_verbs", "dc": "dc_mlx5", "dc_x": "dc_mlx5",
}

// Find returns the transport with the given name, ours or UCX's, in any case.
func Find(name string) (uct.Transport, error) {
	wanted := strings.ToLower(strings.TrimSpace(name))
	wanted = cmp.Or(ucxNames[wanted], wanted)
	var names []string
	for _, t := range All() {
		if t.Name() == wanted {
			return t, nil
		}
		names = append(names, t.Name())
	}
	return nil, fmt.Errorf("there is no transport %q: choose from %s", name, strings.Join(names, ", "))
}

// Devices is the transport's own method, but with an error if it has none.
func Devices(t uct.Transport) ([]uct.Device, error) {
	devices, err := t.Devices()
	if err == nil && len(devices) == 0 {
		err = errors.New("this machine has no device for it")
	}
	return devices, err
}

// OnlyByName reports whether opening the transport changes the machine, so that
// a command must not do it unasked: ud_xdp attaches a program to an interface.
func OnlyByName(t uct.Transport) bool { return t.Capabilities().ChangesHost }

// Models returns the names of a transport's software models.
func Models(t uct.Transport) (names []string) {
	devices, _ := t.Devices() // Open reports a failure
	for _, d := range devices {
		if d.Model {
			names = append(names, d.Name)
		}
	}
	return names
}

// IsModel reports whether some transport has a software model of that name, in
// any case.
func IsModel(device string) bool {
	return slices.ContainsFunc(All(), func(t uct.Transport) bool {
		return slices.ContainsFunc(Models(t), func(model string) bool { return strings.EqualFold(model, device) })
	})
}

// WithTagOffload returns the transport with its device matching tagged messages.
func WithTagOffload(t uct.Transport) (uct.Transport, error) {
	rc, ok := t.(mlx5.Transport)
	if !ok {
		return nil, fmt.Errorf("only rc_mlx5 offloads tag matching, not %s: %w", t.Name(), errors.ErrUnsupported)
	}
	rc.TagOffload = true
	return rc, nil
}
