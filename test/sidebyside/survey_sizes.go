package main

import (
	"fmt"
	"go/ast"
	"go/constant"
	"go/parser"
	"go/token"
	"go/types"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gouct/gouct/test/sidebyside/internal/workload"
)

// spread are the sizes of every sweep. Most are odd, so that nothing is tuned to them.
var spread = []int{1, 8, 61, 1000, 4099, 50_001, 300_007, 3*mib + 5, 64 * mib}

// thresholds name the constants at which each package changes its protocol.
var thresholds = map[string][]string{
	"ucp":     {"maxBatched", "maxDirect", "maxBatch", "maxPiece", "minLoan"},
	"ucx":     {"shortFrame", "lendFrom", "longFrame"},
	"uct/shm": {"minCrossWrite", "maxMessage", "maxCrossCopy"},
	"uct/tcp": {"directBytes", "maxMessage"},
}

// readThresholds returns the values of thresholds in the module's source.
func readThresholds() (map[string][]int, error) {
	root, err := exec.Command("go", "list", "-m", "-f", "{{.Dir}}", "github.com/gouct/gouct").Output()
	if err != nil {
		return nil, fmt.Errorf("find gouct's source, which takes a folder in its module: %w", err)
	}
	values := map[string][]int{}
	for dir, names := range thresholds {
		scope := declarations(filepath.Join(strings.TrimSpace(string(root)), dir))
		for _, name := range names {
			c, ok := scope.Lookup(name).(*types.Const)
			if !ok || c.Val().Kind() != constant.Int {
				return nil, fmt.Errorf("%s has no integer constant %s: update the survey's thresholds", dir, name)
			}
			v, _ := constant.Int64Val(c.Val())
			values[dir] = append(values[dir], int(v))
		}
	}
	return values, nil
}

// declarations checks a package without its imports, which is enough for
// constants. What fails shows as a missing name.
func declarations(dir string) *types.Scope {
	set := token.NewFileSet()
	var files []*ast.File
	paths, _ := filepath.Glob(filepath.Join(dir, "*.go"))
	for _, path := range paths {
		if strings.HasSuffix(path, "_test.go") {
			continue
		}
		if file, err := parser.ParseFile(set, path, nil, parser.SkipObjectResolution); err == nil {
			files = append(files, file)
		}
	}
	config := types.Config{IgnoreFuncBodies: true, Error: func(error) {}}
	pkg, _ := config.Check(dir, set, files, nil)
	return pkg.Scope()
}

// sizes returns the spread and both sides of each threshold on the sweep's path,
// as far as the operation takes them.
func (s sweep) sizes(thresholds map[string][]int) []int {
	sizes := append(slices.Clone(spread), s.least, s.most)
	for _, at := range thresholds[s.source()] {
		// Some thresholds count a header, so the lower side leaves room for one.
		sizes = append(sizes, at-1-min(at/4, 64), at+1)
	}
	slices.Sort(sizes)
	return slices.DeleteFunc(slices.Compact(sizes), func(n int) bool { return n < s.least || n > s.most })
}

// source returns the package whose thresholds the sweep crosses.
func (s sweep) source() string {
	switch s.api {
	case "", workload.UCT:
		return "uct/" + s.link.name
	case workload.UCX:
		return "ucx"
	}
	return "ucp"
}
