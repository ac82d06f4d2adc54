// Package rawio makes the system calls of a non-blocking socket without allocating.
//
// They do so without telling Go's scheduler. They cannot block, and telling it
// would wake its monitor thread, which on a lightly loaded server costs more than the call.
package rawio

import (
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/netio/raceorder"
)

func result(n uintptr, errno syscall.Errno) (int, syscall.Errno) {
	if errno != 0 {
		return 0, errno
	}
	return int(n), 0
}

func received(n uintptr, errno syscall.Errno) (int, syscall.Errno) {
	if errno == 0 {
		raceorder.Acquire()
	}
	return result(n, errno)
}

func iovec(b []byte) unix.Iovec {
	iov := unix.Iovec{Base: unsafe.SliceData(b)}
	iov.SetLen(len(b))
	return iov
}

const sendFlags = unix.MSG_DONTWAIT | unix.MSG_NOSIGNAL

// Send writes first and then second, and returns how many bytes the socket took.
func Send(fd int, first, second []byte) (int, syscall.Errno) {
	if len(second) == 0 { // which has a cheaper call
		raceorder.Release()
		return result(sendOne(fd, first, sendFlags))
	}
	iov := [...]unix.Iovec{iovec(first), iovec(second)}
	return sendVector(fd, iov[:], sendFlags)
}

// SendLast is Send for the last bytes. If the socket takes them all, the end of the stream leaves in the same packet.
func SendLast(fd int, b []byte) (int, syscall.Errno) {
	raceorder.Release()
	n, errno := result(sendOne(fd, b, flagsFor(true)))
	if n == len(b) {
		_, _, _ = syscall.RawSyscall(unix.SYS_SHUTDOWN, uintptr(fd), unix.SHUT_WR, 0) // fails only after a reset
	}
	return n, errno
}

// Push sends what a Write with more has let TCP keep.
func Push(fd int) {
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1) // other sockets keep nothing
}

// sendOne and receiveOne are small enough to inline, since each return after a system call
// is mispredicted. For the same reason they use package syscall, which unix calls in turn.
func sendOne(fd int, b []byte, flags uintptr) (n uintptr, errno syscall.Errno) {
	n, _, errno = syscall.RawSyscall6(unix.SYS_SENDTO, uintptr(fd), uintptr(unsafe.Pointer(unsafe.SliceData(b))), uintptr(len(b)), flags, 0, 0)
	return
}

func receiveOne(fd int, b []byte) (n uintptr, errno syscall.Errno) {
	n, _, errno = syscall.RawSyscall6(unix.SYS_RECVFROM, uintptr(fd), uintptr(unsafe.Pointer(unsafe.SliceData(b))), uintptr(len(b)), unix.MSG_DONTWAIT, 0, 0)
	return
}

func sendVector(fd int, iov []unix.Iovec, flags uintptr) (int, syscall.Errno) {
	header := unix.Msghdr{Iov: &iov[0]}
	header.SetIovlen(len(iov))
	raceorder.Release()
	n, _, errno := syscall.RawSyscall6(unix.SYS_SENDMSG, uintptr(fd), uintptr(unsafe.Pointer(&header)), flags, 0, 0, 0)
	return result(n, errno)
}

// SendByte writes one byte, if the socket takes it.
func SendByte(fd int) {
	var b byte
	_, _, _ = syscall.RawSyscall6(unix.SYS_SENDTO, uintptr(fd), uintptr(unsafe.Pointer(&b)), 1, sendFlags, 0, 0)
}

// Receive fills three buffers in turn, of which the first two may be empty. It returns how many bytes it read.
func Receive(fd int, first, second, third []byte) (int, syscall.Errno) {
	if len(first)+len(second) == 0 { // which has a cheaper call
		return received(receiveOne(fd, third))
	}
	iov := [...]unix.Iovec{iovec(first), iovec(second), iovec(third)}
	header := unix.Msghdr{Iov: &iov[0], Iovlen: 3}
	n, _, errno := syscall.RawSyscall6(unix.SYS_RECVMSG, uintptr(fd), uintptr(unsafe.Pointer(&header)), unix.MSG_DONTWAIT, 0, 0, 0)
	return received(n, errno)
}

// Poll returns those of the events that the socket has now, with errors and hang-ups.
func Poll(fd int, events int16) int16 {
	request := unix.PollFd{Fd: int32(fd), Events: events}
	var now unix.Timespec
	// A signal interrupts the call only after it has found nothing.
	_, _, _ = syscall.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&request)), 1, uintptr(unsafe.Pointer(&now)), 0, 0, 0)
	return request.Revents
}

// SendBufferFree returns how much of the socket's send buffer is unused, as the
// kernel counts: with its own records of each packet.
func SendBufferFree(fd int) (int, syscall.Errno) {
	var info [unix.SK_MEMINFO_VARS]uint32
	size := uint32(unsafe.Sizeof(info))
	_, _, errno := syscall.RawSyscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_SOCKET, unix.SO_MEMINFO,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	used := max(info[unix.SK_MEMINFO_WMEM_QUEUED], info[unix.SK_MEMINFO_WMEM_ALLOC]) // TCP's count; a unix socket's
	return int(info[unix.SK_MEMINFO_SNDBUF]) - int(used), errno
}

// ReceiveFile reads one message of a unix socket into p, which is not empty. file is the
// descriptor that came with it, or -1. The kernel closes any others.
func ReceiveFile(fd int, p []byte) (n, file int, errno syscall.Errno) {
	var control struct {
		unix.Cmsghdr
		file int32
	}
	iov := unix.Iovec{Base: &p[0]}
	iov.SetLen(len(p))
	header := unix.Msghdr{Iov: &iov, Iovlen: 1, Control: (*byte)(unsafe.Pointer(&control))}
	header.SetControllen(unix.CmsgLen(4))
	size, _, errno := unix.RawSyscall(unix.SYS_RECVMSG, uintptr(fd), uintptr(unsafe.Pointer(&header)), unix.MSG_DONTWAIT|unix.MSG_CMSG_CLOEXEC)
	if errno != 0 {
		return 0, -1, errno
	}
	if control.Level != unix.SOL_SOCKET || control.Type != unix.SCM_RIGHTS {
		control.file = -1
	}
	return int(size), int(control.file), 0
}
