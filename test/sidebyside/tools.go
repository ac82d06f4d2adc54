package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/gouct/gouct/test/internal/bench"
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
	ucx, _ := exec.Command(filepath.Join(filepath.Dir(ucxPerftest), "ucx_info"), "-v").Output() // or it is unknown
	return bench.Machine() + ", UCX " + bench.Find(`[Vv]ersion:? ([\d.]+)`, ucx)
}
