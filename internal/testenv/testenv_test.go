package testenv

import (
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// recorder notes how a test would have ended.
type recorder struct {
	testing.TB
	outcome string
	cleanup func()
}

func (r *recorder) Cleanup(f func())          { r.cleanup = f }
func (r *recorder) Skipf(f string, a ...any)  { r.outcome = "skip: " + fmt.Sprintf(f, a...) }
func (r *recorder) Errorf(f string, a ...any) { r.outcome = "fail: " + fmt.Sprintf(f, a...) }
func (r *recorder) Fatalf(f string, a ...any) { r.Errorf(f, a...) }

func TestMissingProgramSkipsExceptInCI(t *testing.T) {
	r := &recorder{TB: t}
	t.Setenv("CI", "")
	NeedProgram(r, "no-such-program")
	assert.Equal(t, "skip: needs no-such-program on PATH", r.outcome)
	t.Setenv("CI", "true")
	NeedProgram(r, "no-such-program")
	assert.Contains(t, r.outcome, "fail: ")
}

func TestCheckLeaksNamesWhatIsLeft(t *testing.T) {
	clean, leaky := &recorder{TB: t}, &recorder{TB: t}
	CheckLeaks(clean)
	CheckLeaks(leaky)
	f, err := os.Open(os.DevNull)
	require.NoError(t, err)
	b, err := unix.Mmap(-1, 0, 4096, unix.PROT_READ, unix.MAP_SHARED|unix.MAP_ANON)
	require.NoError(t, err)

	leaky.cleanup()
	assert.Contains(t, leaky.outcome, os.DevNull)
	assert.Contains(t, leaky.outcome, "mapping ")

	require.NoError(t, f.Close())
	require.NoError(t, unix.Munmap(b))
	clean.cleanup()
	assert.Empty(t, clean.outcome)
}
