//go:build !linux || nocuda

package cuda

import "errors"

func loadLibrary(string) error {
	return errors.New("this program was built with the tag nocuda, or not for Linux")
}

// invoke is never reached, since no function has been loaded.
func invoke(uintptr, []uintptr) result { return errorNotInitialized }
