package transports

import (
	"errors"
	"fmt"

	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/mlx5"
)

// WithTagOffload returns the transport with its device matching tagged messages.
func WithTagOffload(t uct.Transport) (uct.Transport, error) {
	rc, ok := t.(mlx5.Transport)
	if !ok {
		return nil, fmt.Errorf("only rc_mlx5 offloads tag matching, not %s: %w", t.Name(), errors.ErrUnsupported)
	}
	rc.TagOffload = true
	return rc, nil
}
