package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
)

// ucxPackage is the release that the targets were set against.
const ucxPackage = "ucx=1.22"

// findUCX returns the path of ucx_perftest: in prefix if that is given, else on
// PATH, else in the user's cache, where it installs UCX the first time.
func findUCX(prefix string) (string, error) {
	if prefix != "" {
		return absolute(filepath.Join(prefix, "bin", "ucx_perftest"))
	}
	if path, err := absolute("ucx_perftest"); err == nil {
		return path, nil
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	prefix = filepath.Join(cache, "gouct", "ucx")
	if path, err := findUCX(prefix); err == nil {
		return path, nil
	}
	fmt.Fprintf(os.Stderr, "Installing %s from conda-forge in %s\n", ucxPackage, prefix)
	if err := runAloud("micromamba", "create", "--yes", "--quiet", "--prefix", prefix, "--override-channels", "--channel", "conda-forge", ucxPackage); err != nil {
		return "", fmt.Errorf("%w: install micromamba, or name an installed UCX with -ucx", err)
	}
	return findUCX(prefix)
}

func absolute(program string) (string, error) {
	path, err := exec.LookPath(program)
	if err != nil {
		return "", err
	}
	return filepath.Abs(path)
}

// buildPerf builds uct_perf in dir, and returns its path.
func buildPerf(dir string) (string, error) {
	path := filepath.Join(dir, "uct_perf")
	return path, runAloud("go", "build", "-o", path, "github.com/gouct/gouct/cmd/uct_perf")
}

func runAloud(name string, args ...string) error {
	cmd := exec.Command(name, args...)
	cmd.Stdout, cmd.Stderr = os.Stderr, os.Stderr
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("%s %s: %w", name, args[0], err)
	}
	return nil
}

// describeMachine says what the figures were measured on.
func describeMachine(ucxPerftest string) string {
	find := func(pattern string, text []byte) string {
		if match := regexp.MustCompile(pattern).FindSubmatch(text); match != nil {
			return string(match[1])
		}
		return "(unknown)"
	}
	// What cannot be read is reported as unknown.
	cpus, _ := os.ReadFile("/proc/cpuinfo")
	kernel, _ := os.ReadFile("/proc/sys/kernel/osrelease")
	ucx, _ := exec.Command(filepath.Join(filepath.Dir(ucxPerftest), "ucx_info"), "-v").Output()
	return fmt.Sprintf("%s with %d CPUs, Linux %s, %s, UCX %s", find(`model name\s*: (.*)`, cpus), runtime.NumCPU(),
		find(`([\d.]+)`, kernel), runtime.Version(), find(`[Vv]ersion:? ([\d.]+)`, ucx))
}
