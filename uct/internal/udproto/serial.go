package udproto

// serialLead returns how far serial number a is ahead of b, or behind it if
// negative. Serial numbers wrap, so the answer holds while the two are less than
// half their range apart.
func serialLead[T ~uint16 | ~uint32](a, b T) int {
	if d := a - b; d <= ^T(0)>>1 {
		return int(d)
	}
	return -int(b - a)
}
