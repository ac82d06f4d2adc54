package mem

import (
	"errors"
	"fmt"
	"runtime/debug"
)

// ErrFault means that memory could not be read or written.
var ErrFault = errors.New("the memory is not accessible: its file was truncated or is out of space, or its mapping does not allow the access")

// Guard calls touch, and returns an error that matches ErrFault if touch faults. A
// user's memory may be a mapped file, which any process can truncate, and an
// unguarded touch of it then kills this one. Other panics pass through.
//
// A fault abandons touch where it is, so touch must hold no lock and leave
// nothing half done but its copy. Guard allocates nothing unless it fails.
func Guard(touch func()) (err error) {
	was, returned := debug.SetPanicOnFault(true), false
	defer func() {
		debug.SetPanicOnFault(was)
		if !returned {
			err = faultOf(recover())
		}
	}()
	touch()
	returned = true
	return nil
}

func faultOf(panicked any) error {
	if fault, ok := panicked.(interface{ Addr() uintptr }); ok {
		return fmt.Errorf("%w (address %#x)", ErrFault, fault.Addr())
	}
	if panicked != nil { // nil is runtime.Goexit
		panic(panicked)
	}
	return nil
}

// GuardedCopy is Copy under Guard. After an error, any part of dst may have changed.
func GuardedCopy(dst, src []byte) (n int, err error) {
	err = Guard(func() { n = Copy(dst, src) })
	return n, err
}

// CheckAccess returns an error that matches ErrFault if b is seen not to be readable,
// or with write not to be writable. It tries the two ends, which covers a whole
// mapping and the length of its file in constant time. The answer can change at any
// time, so accesses still need Guard.
func CheckAccess(b []byte, write bool) error {
	if len(b) == 0 {
		return nil
	}
	if err := Guard(func() { Touch(b) }); err != nil {
		return err
	}
	if write && (!writable(&b[0]) || !writable(&b[len(b)-1])) {
		return fmt.Errorf("%w (it cannot be written)", ErrFault)
	}
	return nil
}

// Touch reads the two ends of b, which is not empty, and so faults now if a copy of a
// truncated file would fault half way. It is not inlined, so that its loads stay.
//
//go:noinline
//go:norace
func Touch(b []byte) byte { return b[0] | b[len(b)-1] }
