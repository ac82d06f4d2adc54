package unpaced

import "golang.org/x/sys/unix"

// The algorithm only changes the speed, so a socket that refuses these will do.

func congestion(fd uintptr) string {
	name, _ := unix.GetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION)
	return name
}

func setCongestion(fd uintptr, name string) {
	_ = unix.SetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION, name)
}
