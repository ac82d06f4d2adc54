package ucp

import (
	"context"
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/tcp"
)

func TestAMeshTooLargeForRCPrefersDC(t *testing.T) {
	open := func(size int, config Config) (names []string, settled Config) {
		m, err := NewMesh("127.0.0.1:0", MeshConfig{Config: config, Size: size, Lookup: func(context.Context, int) (string, error) { return "", nil }})
		require.NoError(t, err)
		require.NoError(t, m.Close())
		for _, transport := range m.node.config.Transports {
			names = append(names, transport.Name())
		}
		return names, m.node.config
	}
	names, _ := open(1, Config{})
	require.Equal(t, []string{"shm", "rc_mlx5", "rc_verbs", "tcp"}, names)

	devices := map[string]string{"rc_mlx5": "mlx5_1:1"}
	names, settled := open(math.MaxInt, Config{Devices: devices})
	require.Equal(t, []string{"shm", "dc_mlx5", "rc_mlx5", "rc_verbs", "tcp"}, names)
	require.Equal(t, "mlx5_1:1", settled.Devices["dc_mlx5"])
	require.Len(t, devices, 1)

	names, _ = open(math.MaxInt, Config{Transports: []uct.Transport{tcp.Transport{}}})
	require.Equal(t, []string{"tcp"}, names)
}
