package mem

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

var root = os.DirFS("/")

// A supply is where the process's pages come from: the machine, or a cgroup with a limit.
// Swap does not count, since a device needs its memory to be resident.
type supply struct {
	name            string
	size, available int64
}

// spare is what the supply can give, and still leave everybody's heap room to grow.
func (s supply) spare() int64 { return s.available - min(max(s.size/16, 8<<20), 512<<20) }

// scarcest returns the supply that can spare the least. It looks into a cgroup's page
// cache, which is slow, only where need would not fit without it. A file that is
// missing or hidden means no limit.
func scarcest(files fs.FS, need int64) (supply, error) {
	least := supply{"the machine", math.MaxInt64, math.MaxInt64}
	info, err := readOptional(files, "proc/meminfo")
	if err != nil {
		return least, err
	}
	var system unix.Sysinfo_t
	if total := field(info, "MemTotal:"); total > 0 {
		least.size, least.available = total<<10, field(info, "MemAvailable:")<<10
	} else if unix.Sysinfo(&system) == nil {
		least.size = int64(system.Totalram) * int64(system.Unit)
		least.available = least.size
	}
	dirs, version, err := cgroups(files)
	for _, dir := range dirs {
		s := supply{name: "the cgroup /" + dir, size: math.MaxInt64}
		for _, name := range version.limits {
			if limit, err := readNumber(files, path.Join(dir, name)); err == nil {
				s.size = min(s.size, limit)
			} else if isShortage(err) {
				return least, err
			}
		}
		if s.size > 1<<62 {
			continue
		}
		used, err := readNumber(files, path.Join(dir, version.usage))
		if isShortage(err) {
			return least, err
		}
		s.available = s.size - used
		if s.spare() < need {
			stat, err := readOptional(files, path.Join(dir, "memory.stat"))
			if err != nil {
				return least, err
			}
			s.available += version.reclaimable(stat)
		}
		if s.spare() < least.spare() {
			least = s
		}
	}
	return least, err
}

// A cgroupVersion has the names that differ between the two kinds of cgroup.
type cgroupVersion struct {
	filesystem, usage string
	limits            []string
	cache, dirty      []string // in memory.stat
}

var (
	cgroup1 = cgroupVersion{
		"cgroup", "memory.usage_in_bytes", []string{"memory.limit_in_bytes"},
		[]string{"total_inactive_file", "total_active_file"}, []string{"total_dirty", "total_writeback"},
	}
	// Past memory.high the kernel kills nobody, but slows the whole cgroup to a crawl.
	cgroup2 = cgroupVersion{
		"cgroup2", "memory.current", []string{"memory.max", "memory.high"},
		[]string{"inactive_file", "active_file", "slab_reclaimable"}, []string{"file_dirty", "file_writeback"},
	}
)

func (v *cgroupVersion) reclaimable(stat string) (n int64) {
	for _, name := range v.cache {
		n += field(stat, name)
	}
	for _, name := range v.dirty {
		n -= field(stat, name)
	}
	return max(0, n)
}

// A membership is what cgroups found for one text of /proc/self/cgroup.
type membership struct {
	text    string
	dirs    []string
	version *cgroupVersion
}

// lastMembership saves reading the table of mounts, which can be long.
var lastMembership atomic.Pointer[membership]

// cgroups returns the folders of the process's memory cgroup, and of those above it.
func cgroups(files fs.FS) ([]string, *cgroupVersion, error) {
	text, err := readOptional(files, "proc/self/cgroup")
	if err != nil {
		return nil, nil, err
	}
	if m := lastMembership.Load(); m != nil && m.text == text {
		return m.dirs, m.version, nil
	}
	group, version := "", &cgroup2
	for line := range strings.Lines(text) {
		switch f := strings.SplitN(strings.TrimSpace(line), ":", 3); {
		case len(f) < 3:
		case slices.Contains(strings.Split(f[1], ","), "memory"):
			group, version = f[2], &cgroup1
		case f[1] == "" && version == &cgroup2:
			group = f[2]
		}
	}
	mounts, err := readOptional(files, "proc/self/mountinfo")
	if err != nil {
		return nil, nil, err
	}
	dirs := version.folders(mounts, group)
	lastMembership.Store(&membership{text, dirs, version})
	return dirs, version, nil
}

// folders finds group, and its ancestors, in the mount that shows most of them.
func (v *cgroupVersion) folders(mounts, group string) (most []string) {
	unescape := strings.NewReplacer(`\040`, " ", `\134`, `\`)
	for line := range strings.Lines(mounts) {
		mount, filesystem, _ := strings.Cut(line, " - ")
		m, f := strings.Fields(mount), strings.Fields(filesystem)
		if len(m) < 5 || len(f) < 3 || f[0] != v.filesystem || v == &cgroup1 && !slices.Contains(strings.Split(f[2], ","), "memory") {
			continue
		}
		below, ok := strings.CutPrefix(group+"/", strings.TrimSuffix(unescape.Replace(m[3]), "/")+"/")
		if !ok {
			continue
		}
		dirs := []string{unescape.Replace(m[4])[1:]}
		for name := range strings.FieldsFuncSeq(below, func(r rune) bool { return r == '/' }) {
			dirs = append(dirs, path.Join(dirs[len(dirs)-1], name))
		}
		if len(dirs) > len(most) {
			most = dirs
		}
	}
	return most
}

// isShortage tells a file that cannot be read just now from one that says nothing.
func isShortage(err error) bool {
	return errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE) || errors.Is(err, unix.ENOMEM)
}

func readOptional(files fs.FS, name string) (string, error) {
	b, err := fs.ReadFile(files, name)
	if isShortage(err) {
		return "", fmt.Errorf("look for free memory: %w", err)
	}
	return string(b), nil
}

// readNumber returns the number that a file starts with.
func readNumber(files fs.FS, name string) (int64, error) {
	text, err := readOptional(files, name)
	if err != nil {
		return 0, err
	}
	first, _, _ := strings.Cut(strings.TrimSpace(text), " ")
	return strconv.ParseInt(first, 10, 64)
}

// field returns the number after name on a line of text, or 0.
func field(text, name string) int64 {
	for line := range strings.Lines(text) {
		if rest, ok := strings.CutPrefix(line, name+" "); ok {
			n, _ := strconv.ParseInt(strings.TrimSuffix(strings.TrimSpace(rest), " kB"), 10, 64)
			return n
		}
	}
	return 0
}
