package cuda_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/cuda"
)

// The tests that need a GPU are in test/gpu.
func TestSaysWhyThereIsNoGPU(t *testing.T) {
	t.Setenv("CUDA_VISIBLE_DEVICES", "")
	_, listErr := cuda.Devices()
	_, allocateErr := cuda.Allocate(0, 1)
	_, adoptErr := cuda.Adopt(1<<40, 1)
	for _, err := range []error{listErr, allocateErr, adoptErr} {
		require.ErrorIs(t, err, errors.ErrUnsupported)
		require.Regexp(t, `no usable GPU: .*(libcuda.so.1|no CUDA-capable device|nocuda)`, err.Error())
	}
}
