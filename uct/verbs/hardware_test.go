package verbs

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gouct/gouct/ibv"
	"github.com/gouct/gouct/ucs"
)

func TestOpenExplainsBadNames(t *testing.T) {
	for name, want := range map[string]error{
		"rxe0:": ucs.ErrInvalid, "rxe0:0": ucs.ErrInvalid, "rxe0:257": ucs.ErrInvalid, ":1": ucs.ErrInvalid, " absent:1\r\n": ibv.ErrNoDevice,
	} {
		_, err := Transport{}.Open(name)
		assert.ErrorIs(t, err, want, name)
	}
}
