//go:build !linux

package devx

import "errors"

func readNow(uintptr, []byte) error { return errors.ErrUnsupported }
