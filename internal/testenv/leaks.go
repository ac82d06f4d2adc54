package testenv

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/gouct/gouct/internal/mem"
)

// CheckLeaks fails the test if it ends with a descriptor, a mapping or a
// goroutine that did not exist at the call. Call it first, so that the check
// runs after the test's other clean-ups, and not in a parallel test.
func CheckLeaks(tb testing.TB) {
	tb.Helper()
	startPoller(tb)
	goroutines := goleak.IgnoreCurrent()
	before, mapped := held(tb), mem.Live()
	tb.Cleanup(func() {
		if tb.Failed() {
			return // a test that stopped half way has not cleaned up
		}
		var leaks []string
		for range 20 { // goroutines may still be on their way out
			leaks = slices.DeleteFunc(held(tb), func(r string) bool { return slices.Contains(before, r) })
			if n := mem.Live() - mapped; n > 0 {
				leaks = append(leaks, fmt.Sprintf("%d mappings from mem.Map", n))
			}
			if err := goleak.Find(goroutines); err != nil {
				leaks = append(leaks, err.Error())
			}
			if len(leaks) == 0 {
				return
			}
			time.Sleep(10 * time.Millisecond)
		}
		tb.Errorf("the test leaked:\n%s", strings.Join(leaks, "\n"))
	})
}

// startPoller makes the runtime open its own descriptors, which it never closes.
func startPoller(tb testing.TB) {
	r, w, err := os.Pipe()
	if err != nil {
		tb.Fatal(err)
	}
	_, _ = r.Close(), w.Close()
}

// held describes each descriptor and shared mapping of the process.
func held(tb testing.TB) []string {
	fds, err := os.ReadDir("/proc/self/fd")
	if err != nil {
		tb.Fatal(err)
	}
	var all []string
	for _, fd := range fds {
		// The listing's own descriptor is gone by now.
		if target, err := os.Readlink("/proc/self/fd/" + fd.Name()); err == nil {
			all = append(all, fmt.Sprintf("descriptor %s: %s", fd.Name(), target))
		}
	}
	maps, err := os.ReadFile("/proc/self/maps")
	if err != nil {
		tb.Fatal(err)
	}
	for line := range strings.Lines(string(maps)) {
		if f := strings.Fields(line); strings.HasSuffix(f[1], "s") {
			all = append(all, "mapping "+strings.Join(f, " "))
		}
	}
	return all
}
