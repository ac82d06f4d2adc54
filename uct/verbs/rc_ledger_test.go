package verbs

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

// What needs a kernel is tested in test/verbs.

func TestLedgerFindsOnlyBuffersThatNobodyCanHold(t *testing.T) {
	l := newLedger(4)
	for _, buffer := range []int{3, 1, 0, 2} {
		l.post(buffer)
	}
	audit := func(past uint64) (lost []int) {
		l.audit(func(order uint64) bool { return past < order }, func(buffer int) { lost = append(lost, buffer) })
		return lost
	}
	assert.Empty(t, audit(4), "none is known to have been taken")
	assert.Equal(t, uint64(3), l.complete(0))
	assert.Empty(t, audit(0), "a quiet pair may be filling either")
	assert.Equal(t, []int{3}, audit(1))
	assert.Equal(t, []int{1}, audit(3), "buffer 2 is still in the queue")
	assert.Empty(t, audit(3), "each is reported once")
}
