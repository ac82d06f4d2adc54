package devx

import "errors"

// UAR is a user access region: a page of the card's doorbell registers, mapped into the
// process. CQs are armed at offset 0x20, and send queues are rung at 0x800. Give each
// thread that posts work its own.
type UAR struct {
	object
	Page []byte
	// BlueFlameSize is the size of each of the two alternating halves of the
	// register at 0x800, or 0 if the page is non-cached.
	BlueFlameSize int
}

// AllocUAR maps a page of doorbell registers. It gives a non-cached page in
// place of BlueFlame where the device or the CPU has no write-combining, as in
// many virtual machines.
func (d *Device) AllocUAR(kind UARKind) (*UAR, error) {
	if kind != BlueFlame && kind != NonCached {
		return nil, invalid("unknown UAR kind %d", kind)
	}
	u := new(UAR)
	return orNil(u, d.build(&u.object, "UAR", nil, func() (err error) {
		if kind == BlueFlame && d.caps.BlueFlameSize > 0 {
			u.handle, u.number, u.Page, err = d.driver.AllocUAR(BlueFlame)
			if !errors.Is(err, errors.ErrUnsupported) {
				u.BlueFlameSize = d.caps.BlueFlameSize
				return stepError("allocate UAR", err)
			}
		}
		u.handle, u.number, u.Page, err = d.driver.AllocUAR(NonCached)
		return stepError("allocate UAR", err)
	}))
}
