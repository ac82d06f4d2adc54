// Package testenv holds what tests share about their surroundings: whether
// they can run here, and whether they left anything behind.
package testenv

import (
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"testing"
)

// Missing ends a test that lacks something it needs. On a developer's machine
// the test is skipped; with CI=true it fails, so that CI cannot pass by running
// nothing. The message should say how to provide the thing.
func Missing(tb testing.TB, format string, args ...any) {
	tb.Helper()
	reason := fmt.Sprintf(format, args...)
	if ci, _ := strconv.ParseBool(os.Getenv("CI")); ci {
		tb.Fatalf("CI must run this test, but it needs %s", reason)
	} else {
		tb.Skipf("needs %s", reason)
	}
}

// NeedRoot calls [Missing] unless the test runs as root.
func NeedRoot(tb testing.TB) {
	tb.Helper()
	if os.Geteuid() != 0 {
		Missing(tb, "root")
	}
}

// NeedProgram returns the path of a program, or calls [Missing].
func NeedProgram(tb testing.TB, name string) string {
	tb.Helper()
	path, err := exec.LookPath(name)
	if err != nil {
		Missing(tb, "%s on PATH", name)
	}
	return path
}
