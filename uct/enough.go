package uct

// Enough hints that the next message from this sender is best delivered by a later
// Progress, as when the handler has just used its last buffer. Only the handler
// may call it.
func (m Message) Enough() { m.iface.enough = true }

// Enough reports whether a handler has called Message.Enough since the last call.
// A driver that delivers in bursts may then end the burst.
func (h *InterfaceHost) Enough() bool {
	if !h.enough {
		return false
	}
	h.enough = false
	return true
}
