//go:build !linux

package wait

func yieldThread() {}

func napThread() {}

func breathe() bool { return false }

// Woken has nothing to do here, since every link is a net.Conn.
func Woken() {}
