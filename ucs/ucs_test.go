package ucs_test

import (
	"errors"
	"fmt"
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
