package uct

import (
	"errors"
	"fmt"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct/internal/seam"
)

// HasWindows reports whether Region.Window works on the domain.
func (d *Domain) HasWindows() bool {
	binder, ok := d.driver.(seam.Binder[Region])
	return ok && binder.HasWindows()
}

// Window returns a region that gives peers access to buf, a part of r, and to nothing else.
// It has a key of its own, so r needs no remote right and may be Implicit. The card makes and
// revokes that key with no system call or firmware command, which suits short-lived keys.
//
// A window is for peers only: use r for local operations. r cannot be closed before it. Only RC
// and DC on mlx5 have windows, of up to 2 GiB. Otherwise the error matches errors.ErrUnsupported.
func (r *Region) Window(buf []byte, access Access) (*Region, error) {
	switch {
	case !r.domain.HasWindows():
		return nil, fmt.Errorf("%w: %v has no memory windows, which need mlx5 with DEVX and firmware that has them", errors.ErrUnsupported, r.domain)
	case access == 0 || access&^RemoteAll != 0 || r.access&ReadOnly != 0 && access != RemoteRead:
		return nil, fmt.Errorf("%w: a window takes only remote rights, and only RemoteRead on a ReadOnly region, not %#x", ucs.ErrInvalid, uint8(access))
	case !r.state.Retain():
		return nil, errRegionClosed
	case len(buf) == 0 || !r.state.Contains(buf):
		r.state.Release()
		return nil, fmt.Errorf("%w: a window of %d bytes is empty, or lies outside its region", ucs.ErrInvalid, len(buf))
	}
	window, err := r.domain.register(&Region{bytes: buf, access: access, parent: r})
	if err != nil {
		r.state.Release()
		return nil, err
	}
	window.state.End = window.state.Start // so that it holds no local operation's buffer
	return window, nil
}
