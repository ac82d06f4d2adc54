//go:build !linux

package ucp

import "github.com/gouct/gouct/uct"

func defaultTransports() []uct.Transport { return nil }
