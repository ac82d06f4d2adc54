package mlx5

import (
	"bytes"
	"cmp"
	"encoding/hex"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/mem"
)

// The golden tests compare the data path's encoders and parser with what UCX and
// rdma-core write and read. testdata/vectors/README.md has the format.

// vectorHead is what every vector has.
type vectorHead struct{ ID, Kind, Name, Producer, API string }

// eachVector runs check on every vector of the given kinds. A vector of an
// unknown kind, or with a field that V lacks, fails.
func eachVector[V any](t *testing.T, kinds []string, check func(*testing.T, V)) {
	folder := cmp.Or(os.Getenv("GOUCT_MLX5_VECTORS"), "testdata/vectors")
	files, err := filepath.Glob(filepath.Join(folder, "*.jsonl"))
	require.NoError(t, err)
	require.NotEmpty(t, files, "no vectors in %s", folder)
	for _, file := range files {
		content, err := os.ReadFile(file)
		require.NoError(t, err)
		for line := range bytes.Lines(content) {
			if len(bytes.TrimSpace(line)) == 0 {
				continue
			}
			var head vectorHead
			require.NoError(t, json.Unmarshal(line, &head), file)
			require.Contains(t, []string{"send", "rq", "srq", "cqe"}, head.Kind, "the kind of %s", head.ID)
			if !slices.Contains(kinds, head.Kind) {
				continue
			}
			t.Run(head.ID, func(t *testing.T) {
				var v V
				decoder := json.NewDecoder(bytes.NewReader(line))
				decoder.DisallowUnknownFields()
				require.NoError(t, decoder.Decode(&v))
				check(t, v)
			})
		}
	}
}

type hexBytes []byte

func (h *hexBytes) UnmarshalText(text []byte) (err error) {
	*h, err = hex.DecodeString(string(text))
	return err
}

type hexWord uint64

func (h *hexWord) UnmarshalText(text []byte) error {
	word, err := strconv.ParseUint(string(text), 0, 64)
	*h = hexWord(word)
	return err
}

// stale is what queue memory holds before a test writes to it.
const stale = 0xa5

// queueMemory returns aligned memory full of stale bytes.
func queueMemory(t *testing.T, size int) []byte {
	b, err := mem.Map(size)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, mem.Unmap(b)) })
	copy(b, bytes.Repeat([]byte{stale}, size))
	return b
}

func requireMasked(t *testing.T, want, mask, got []byte) {
	t.Helper()
	require.Len(t, got, len(want))
	require.Len(t, mask, len(want))
	got = slices.Clone(got)
	for i := range got {
		got[i] &= mask[i]
	}
	require.Equal(t, want, got)
}

func requireStale(t *testing.T, b []byte, what string) {
	t.Helper()
	require.Equal(t, len(b), bytes.Count(b, []byte{stale}), "%s was written", what)
}
