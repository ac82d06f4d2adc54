package ucs_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucs"
)

// One completion covers a group of operations. Holding it with Begin keeps Done
// back until the whole group has been posted.
func ExampleCompletion() {
	comp := &ucs.Completion{Done: func(err error) { fmt.Println("done:", err) }}
	comp.Begin()
	for _, outcome := range []error{nil, ucs.ErrPeerFailed, ucs.ErrCanceled} {
		comp.Begin() // as a transport does on accepting an operation
		comp.End(outcome)
	}
	comp.End(nil)
	// Output: done: peer failed
}

func ExampleLimitError() {
	var err error = &ucs.LimitError{What: "the length of am_short", Need: 300, Limit: 236}
	fmt.Println(errors.Is(err, ucs.ErrInvalid), err)
	// Output: true invalid argument: the length of am_short is 300, but the limit is 236
}

func TestCompletionKeepsItsFirstErrorUntilReset(t *testing.T) {
	var seen []error
	comp := &ucs.Completion{Done: func(err error) { seen = append(seen, err) }}
	for _, err := range []error{nil, ucs.ErrDevice, nil} {
		comp.Begin()
		require.Equal(t, 1, comp.Pending())
		comp.End(err)
	}
	comp.Reset()
	comp.Begin()
	comp.End(nil)
	require.Equal(t, []error{nil, ucs.ErrDevice, ucs.ErrDevice, nil}, seen)

	var none *ucs.Completion
	require.NotPanics(t, func() { none.Begin(); none.End(ucs.ErrDevice) })
}

func TestQueueMatchesASlice(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var q ucs.Queue[int]
	var want []int
	for i := 1; i < 5000; i++ {
		switch choice := random.IntN(5); {
		case choice < 2 && len(want) > 0:
			require.Equal(t, want[0], q.Pop())
			want = want[1:]
		case choice == 2:
			require.Zero(t, *q.Extend())
			want = append(want, 0)
		default:
			q.Push(i)
			want = append(want, i)
		}
		require.Equal(t, len(want), q.Len())
		if len(want) > 0 {
			at := random.IntN(len(want))
			require.Equal(t, want[at], *q.At(at))
		}
	}
	require.Zero(t, testing.AllocsPerRun(10_000, func() { q.Push(q.Pop()) }))
}

func TestAheadWraps(t *testing.T) {
	require.Equal(t, 3, ucs.Ahead[uint16](1, 0xfffe))
	require.Equal(t, -3, ucs.Ahead[uint16](0xfffe, 1))
	require.Equal(t, 0x7fff, ucs.Ahead[uint16](0x7fff, 0))
	require.Equal(t, -1<<31, ucs.Ahead[uint32](1<<31, 0))
	require.Zero(t, ucs.Ahead[uint32](9, 9))
}
