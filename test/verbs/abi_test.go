//go:build guest

package verbs

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/cilium/ebpf/btf"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/test/guest"
)

var goSizes = types.SizesFor("gc", "amd64")

// testABI reads package abi's source, so that no structure can be left out.
func testABI(t *testing.T) {
	guest.Shell(t, "modprobe mlx5_ib")
	kernel := loadKernelTypes(t, "ib_uverbs", "rdma_ucm", "rdma_rxe", "mlx5_ib")
	scope := loadABIPackage(t).Scope()
	checked := 0
	for _, name := range scope.Names() {
		s, ok := scope.Lookup(name).Type().Underlying().(*types.Struct)
		if !ok {
			continue
		}
		checked++
		cName := reflect.StructTag(s.Tag(0)).Get("btf")
		outer, path, _ := strings.Cut(cName, ".")
		want := kernel.find(outer)
		if !assert.NotNil(t, want, "%s: the kernel has no struct %q", name, cName) {
			continue
		}
		if path != "" {
			_, want = findMember(want, path)
		}
		checkStruct(t, name, s, want)
	}
	assert.Greater(t, checked, 60)
}

func checkStruct(t *testing.T, name string, s *types.Struct, want btf.Type) {
	assert.Equal(t, sizeOf(t, want), goSizes.Sizeof(s), "size of %s", name)
	var fields []*types.Var
	for f := range s.Fields() {
		fields = append(fields, f)
	}
	for i, offset := range goSizes.Offsetsof(fields) {
		f := fields[i]
		if f.Name() == "_" {
			continue
		}
		path := reflect.StructTag(s.Tag(i)).Get("btf")
		if path == "" {
			path = f.Name()
		}
		wantOffset, wantType := findMember(want, path)
		if assert.NotNil(t, wantType, "%s.%s is not in the kernel's struct", name, f.Name()) {
			assert.Equal(t, wantOffset, offset, "offset of %s.%s", name, f.Name())
			assert.Equal(t, sizeOf(t, wantType), goSizes.Sizeof(f.Type()), "size of %s.%s", name, f.Name())
		}
	}
}

func sizeOf(t *testing.T, typ btf.Type) int64 {
	size, err := btf.Sizeof(typ)
	require.NoError(t, err)
	return int64(size)
}

// findMember follows a dotted path, ignoring case and underscores, and looking
// into anonymous members.
func findMember(typ btf.Type, path string) (offset int64, found btf.Type) {
	var members []btf.Member
	switch c := btf.UnderlyingType(typ).(type) {
	case *btf.Struct:
		members = c.Members
	case *btf.Union:
		members = c.Members
	}
	first, rest, _ := strings.Cut(path, ".")
	for _, m := range members {
		switch {
		case m.Name == "":
			offset, found = findMember(m.Type, path)
		case !strings.EqualFold(strings.ReplaceAll(m.Name, "_", ""), strings.ReplaceAll(first, "_", "")):
		case rest != "":
			offset, found = findMember(m.Type, rest)
		default:
			offset, found = 0, m.Type
		}
		if found != nil {
			return int64(m.Offset.Bytes()) + offset, found
		}
	}
	return 0, nil
}

type kernelTypes []*btf.Spec

func loadKernelTypes(t *testing.T, modules ...string) (specs kernelTypes) {
	cache := btf.NewCache()
	for _, module := range modules {
		spec, err := cache.Module(module)
		require.NoError(t, err)
		specs = append(specs, spec)
	}
	return append(specs, must(cache.Kernel())(t))
}

func (k kernelTypes) find(name string) btf.Type {
	for _, spec := range k {
		var s *btf.Struct
		if spec.TypeByName(name, &s) == nil {
			return s
		}
	}
	return nil
}

// hostLayoutOnly supplies packages structs and unsafe, since the guest has no Go toolchain.
type hostLayoutOnly struct{}

func (hostLayoutOnly) Import(path string) (*types.Package, error) {
	if path != "structs" {
		return types.Unsafe, nil
	}
	pkg := types.NewPackage(path, path)
	name := types.NewTypeName(token.NoPos, pkg, "HostLayout", nil)
	types.NewNamed(name, types.NewStruct(nil, nil), nil)
	pkg.Scope().Insert(name)
	pkg.MarkComplete()
	return pkg, nil
}

func loadABIPackage(t *testing.T) *types.Package {
	paths, err := filepath.Glob("../../internal/rdma/uverbs/abi/*.go")
	require.NoError(t, err)
	fset := token.NewFileSet()
	var files []*ast.File
	for _, path := range paths {
		file, err := parser.ParseFile(fset, path, nil, 0)
		require.NoError(t, err)
		files = append(files, file)
	}
	pkg, err := (&types.Config{Importer: hostLayoutOnly{}}).Check("abi", fset, files, nil)
	require.NoError(t, err)
	return pkg
}
