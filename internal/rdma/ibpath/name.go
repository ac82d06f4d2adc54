package ibpath

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/gouct/gouct/ucs"
)

// ParsePortName splits a name such as "mlx5_0:1". The port is 0 if the name has
// none, and the device empty if the name is.
func ParsePortName(name string) (device string, port uint8, err error) {
	device, digits, hasPort := strings.Cut(strings.TrimSpace(name), ":")
	num, err := strconv.ParseUint(digits, 10, 8)
	if hasPort && (err != nil || num == 0 || device == "") {
		return "", 0, fmt.Errorf("%w: %q is not a device name such as rxe0 or mlx5_0:1", ucs.ErrInvalid, name)
	}
	return device, uint8(num), nil
}
