package tcp

import (
	"os"
	"testing"

	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/ucttest"
)

func TestMain(m *testing.M) {
	ucttest.ServePeer(Transport{}.Open)
	os.Exit(m.Run())
}

func openLoopback(ucttest.Side) (*uct.Domain, error) { return Transport{}.Open("lo") }

var acrossProcesses = ucttest.Subject{Open: openLoopback, Process: &ucttest.Process{Arg: "lo"}}

func TestConformanceInOneProcess(t *testing.T) { ucttest.Run(t, ucttest.Subject{Open: openLoopback}) }

func TestConformanceAcrossProcesses(t *testing.T) { ucttest.Run(t, acrossProcesses) }
