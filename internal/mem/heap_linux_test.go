package mem_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/mem"
)

var global [16]byte

func TestGoMemoryIsToldFromMappings(t *testing.T) {
	mapped, err := mem.Map(4096)
	require.NoError(t, err)
	require.False(t, mem.IsGo(mapped))
	require.NoError(t, mem.Unmap(mapped))
	require.True(t, mem.IsGo(make([]byte, 1<<20)[100:]))
	require.True(t, mem.IsGo(global[:]))
}
