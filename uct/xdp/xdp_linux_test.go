package xdp

import (
	"testing"

	"github.com/gouct/gouct/uct/ucttest"
)

func TestConformance(t *testing.T) {
	a, b := cable(t, "")
	a.hold(t, quick)
	b.hold(t, quick)
	ucttest.Run(t, between(a, b, quick, quick))
}

func TestConformanceAcrossProcesses(t *testing.T) {
	a, others := switched(t, 6)
	a.hold(t, quick)
	subject := between(a, "", quick, quick)
	subject.Process = &ucttest.Process{Arg: others}
	subject.Slow = true // the kernel takes 0.1 s to release each process's sockets
	ucttest.Run(t, subject)
}
