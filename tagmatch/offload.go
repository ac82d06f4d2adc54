package tagmatch

// A Device is a list of receives that hardware matches. Its methods must not
// call back into the Offload.
type Device[R any] interface {
	// Append adds a receive to the end of the list, or declines: the list is
	// full, or the receive does not suit it.
	Append(receive *Entry[R]) bool
	// Withdraw asks for a receive back. The answer comes later, through
	// Offload.Consumed or Offload.Withdrawn.
	Withdraw(receive *Entry[R])
	// Forget is the forced cancel of a receive that the device cannot match any
	// more. The Offload must hear nothing further of it, not even the answer to
	// an earlier Withdraw.
	Forget(receive *Entry[R])
}

type deviceState uint8

const (
	inSoftware deviceState = iota
	inDevice
	recalling // being withdrawn, to stay posted in software
	canceling // being withdrawn for good
)

// An Offload keeps the oldest receives of a Matcher in a device too. The device
// never holds a receive while an older one is in software only, so both choose
// the same receive for any message. What overflows waits in software, and moves
// up as room appears.
//
// Its methods replace the Matcher's Post, Match and Cancel. While the device
// holds receives, every message must pass through the device.
type Offload[R, M any] struct {
	matcher   *Matcher[R, M]
	device    Device[R]
	receives  ageList[R]
	overflow  *Entry[R] // the oldest receive that is in software only
	held      int
	suspended int
}

// NewOffload returns the Offload of a Matcher, which may hold receives already.
func NewOffload[R, M any](m *Matcher[R, M], device Device[R]) *Offload[R, M] {
	o := &Offload[R, M]{matcher: m, device: device}
	for _, receive := range m.Receives() {
		o.receives.push(receive)
	}
	o.overflow = o.receives.oldest
	return o
}

// Held returns how many receives the device may still match.
func (o *Offload[R, M]) Held() int { return o.held }

// Post queues a receive for which the Matcher's Probe has found nothing.
func (o *Offload[R, M]) Post(receive *Entry[R], tag, mask uint64) {
	o.matcher.Post(receive, tag, mask)
	o.receives.push(receive)
	if o.overflow == nil {
		o.overflow = receive
	}
	o.Refill()
}

// Refill moves receives from software to the device while it takes them. Call
// it when the device may have room again.
func (o *Offload[R, M]) Refill() {
	for o.suspended == 0 && o.overflow != nil && o.overflow.device == inSoftware && o.device.Append(o.overflow) {
		o.overflow.device = inDevice
		o.overflow = o.overflow.newer
		o.held++
	}
}

// Unexpected removes and returns the receive for a message that the device did
// not match, or returns nil. If the device holds that receive, it got it after
// the message, and by Sync has not enabled it: a forced cancel is safe.
func (o *Offload[R, M]) Unexpected(tag uint64) *Entry[R] {
	receive := o.matcher.receives.find(tag)
	if receive == nil {
		return nil
	}
	if receive.device != inSoftware {
		o.device.Forget(receive)
	}
	o.remove(receive)
	return receive
}

// Consumed removes a receive that the device has matched.
func (o *Offload[R, M]) Consumed(receive *Entry[R]) { o.remove(receive) }

// Cancel removes a posted receive and returns true, unless the device holds it.
// Then it stays posted until a message matches it or Withdrawn returns true.
func (o *Offload[R, M]) Cancel(receive *Entry[R]) bool {
	switch receive.device {
	case inSoftware:
		o.remove(receive)
		return true
	case inDevice:
		o.device.Withdraw(receive)
	}
	receive.device = canceling
	return false
}

// Withdrawn records that the device has given a receive back unmatched. It returns true
// if that completes a Cancel, and false if the receive stays posted.
func (o *Offload[R, M]) Withdrawn(receive *Entry[R]) (canceled bool) {
	if receive.device == canceling {
		o.remove(receive)
		return true
	}
	receive.device = inSoftware
	o.held--
	return false
}

// Suspend takes all receives back from the device, and gives it no more until a
// matching Resume. Once Held is zero, messages may bypass the device.
func (o *Offload[R, M]) Suspend() {
	o.suspended++
	// Newest first, so that what the device holds is always the oldest.
	for e := o.receives.newest; e != nil; e = e.older {
		if e.device == inDevice {
			e.device = recalling
			o.device.Withdraw(e)
		}
	}
	o.overflow = o.receives.oldest
}

// Resume undoes one Suspend.
func (o *Offload[R, M]) Resume() { o.suspended-- }

func (o *Offload[R, M]) remove(receive *Entry[R]) {
	if receive.device != inSoftware {
		receive.device = inSoftware
		o.held--
	}
	if o.overflow == receive {
		o.overflow = receive.newer
	}
	o.receives.remove(receive)
	o.matcher.Cancel(receive)
}
