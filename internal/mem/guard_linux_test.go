package mem

import (
	"bytes"
	"os"
	"path/filepath"
	"runtime/debug"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const mappedFileSize = 256 << 10

func mapFile(t *testing.T, prot int) (*os.File, []byte) {
	file, err := os.Create(filepath.Join(t.TempDir(), "mapped"))
	require.NoError(t, err)
	_, err = file.Write(bytes.Repeat([]byte{7}, mappedFileSize))
	require.NoError(t, err)
	b, err := unix.Mmap(int(file.Fd()), 0, mappedFileSize, prot, unix.MAP_SHARED)
	require.NoError(t, err)
	t.Cleanup(func() {
		require.NoError(t, unix.Munmap(b))
		require.NoError(t, file.Close())
	})
	return file, b
}

func TestCopyingATruncatedFileIsAnError(t *testing.T) {
	file, mapped := mapFile(t, readWrite)
	require.NoError(t, file.Truncate(mappedFileSize/2))
	for _, n := range []int{1, 100, mappedFileSize/2 + 1} { // each way of copying
		end, other := mapped[mappedFileSize-n:], make([]byte, n)
		_, err := GuardedCopy(other, end)
		require.ErrorIs(t, err, ErrFault)
		_, err = GuardedCopy(end, other)
		require.ErrorIs(t, err, ErrFault)
	}
	require.False(t, debug.SetPanicOnFault(false), "the goroutine's setting is restored")
	got := make([]byte, mappedFileSize/4)
	require.Zero(t, testing.AllocsPerRun(10, func() { _, _ = GuardedCopy(got, mapped) }))
	require.Equal(t, bytes.Repeat([]byte{7}, len(got)), got)
}

func TestGuardLetsOtherPanicsPass(t *testing.T) {
	require.PanicsWithValue(t, "other", func() { _ = Guard(func() { panic("other") }) })
	var missing *int
	require.Panics(t, func() { _ = Guard(func() { *missing = 1 }) })
}

func TestCheckAccessSeesPermissionsAndLength(t *testing.T) {
	_, readOnly := mapFile(t, unix.PROT_READ)
	require.NoError(t, CheckAccess(readOnly, false))
	require.ErrorIs(t, CheckAccess(readOnly[1:3], true), ErrFault)
	_, closed := mapFile(t, unix.PROT_NONE)
	require.ErrorIs(t, CheckAccess(closed, false), ErrFault)

	file, open := mapFile(t, readWrite)
	require.NoError(t, CheckAccess(open[1:mappedFileSize-2], true))
	require.Equal(t, bytes.Repeat([]byte{7}, mappedFileSize), open)
	require.NoError(t, CheckAccess(make([]byte, 3)[1:], true))
	require.NoError(t, file.Truncate(mappedFileSize/2))
	require.ErrorIs(t, CheckAccess(open, false), ErrFault)
}
