//go:build !linux

package xdp

import (
	"errors"
	"fmt"

	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/udproto"
)

func listDevices(settings) ([]uct.Device, error) { return nil, nil }

func openDevice(string, settings) (udproto.Backend, string, error) {
	return nil, "", fmt.Errorf("AF_XDP is Linux's: %w", errors.ErrUnsupported)
}
