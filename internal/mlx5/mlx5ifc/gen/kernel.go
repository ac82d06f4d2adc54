package main

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/cilium/ebpf/btf"
)

// kernel is what the mlx5 modules say about the firmware.
type kernel struct {
	structs   map[string]layout
	constants map[string]uint64
}

// layout and member count in bits: mlx5_ifc.h declares a byte for each.
type layout struct {
	size    int
	members map[string]member
}

type member struct {
	offset, size int
	layout       string // the member's own structure, if it is one
	array        bool
}

func loadKernel(dir string) (kernel, error) {
	k := kernel{map[string]layout{}, map[string]uint64{}}
	base, err := btf.LoadSpec(filepath.Join(dir, "vmlinux"))
	if err != nil {
		return k, err
	}
	for _, module := range []string{"mlx5_core", "mlx5_ib"} {
		raw, err := os.ReadFile(filepath.Join(dir, module))
		if err != nil {
			return k, err
		}
		spec, err := btf.LoadSplitSpecFromReader(bytes.NewReader(raw), base)
		if err != nil {
			return k, fmt.Errorf("%s: %w", module, err)
		}
		for t, err := range spec.All() {
			if err == nil {
				err = k.add(t)
			}
			if err != nil {
				return k, fmt.Errorf("%s: %w", module, err)
			}
		}
	}
	return k, nil
}

func (k kernel) add(t btf.Type) error {
	if enum, ok := t.(*btf.Enum); ok {
		for _, v := range enum.Values {
			k.constants[v.Name] = v.Value
		}
	}
	name := layoutName(t)
	if name == "" {
		return nil
	}
	s := t.(*btf.Struct)
	l := layout{int(s.Size), map[string]member{}}
	for _, m := range s.Members {
		size, err := btf.Sizeof(m.Type)
		if err != nil {
			return fmt.Errorf("%s.%s: %w", name, m.Name, err)
		}
		l.members[m.Name] = member{int(m.Offset.Bytes()), size, layoutName(m.Type), !isBits(m.Type)}
	}
	k.structs[name] = l
	return nil
}

// layoutName returns NAME for struct mlx5_ifc_NAME_bits, and otherwise "".
func layoutName(t btf.Type) string {
	if s, ok := t.(*btf.Struct); ok {
		if name, ok := strings.CutPrefix(s.Name, "mlx5_ifc_"); ok {
			return strings.TrimSuffix(name, "_bits")
		}
	}
	return ""
}

// isBits reports whether t is u8[N], which stands for a number of N bits.
func isBits(t btf.Type) bool {
	array, ok := t.(*btf.Array)
	if ok {
		_, ok = btf.UnderlyingType(array.Type).(*btf.Int)
	}
	return ok
}

// checkReserved refuses a field of ours that overlaps one that the kernel names.
func (l layout) checkReserved(m member) error {
	if m.offset+m.size > l.size {
		return fmt.Errorf("ends after the structure's %#x bits", l.size)
	}
	for name, other := range l.members {
		if !strings.HasPrefix(name, "reserved") && m.offset < other.offset+other.size && other.offset < m.offset+m.size {
			return fmt.Errorf("overlaps %s", name)
		}
	}
	return nil
}
