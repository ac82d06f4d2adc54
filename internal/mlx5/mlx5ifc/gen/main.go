// Command gen writes NAME_gen.go for each NAME.layout in a folder, from the BTF
// of the kernel's mlx5 modules. Run it where mlx5_ib is loaded, or on copies of
// vmlinux, mlx5_core and mlx5_ib from /sys/kernel/btf:
//
//	go run ./internal/mlx5/mlx5ifc/gen [-btf DIR] [-check] internal/mlx5/mlx5ifc
//
// A layout file holds declarations, each a heading and the words after it. A #
// starts a comment.
//
//	struct qpc: state dbr_umem_id@0x720:32
//	struct query_qp_out 0x880: qpc@0xc0:qpc
//	enum MLX5_CMD_OP_ Op: CREATE_QP QUERY_QP
//	names MLX5_CMD_OP_ Op:
//
// A plain word is looked up in the BTF. FIELD@OFFSET:BITS and
// FIELD@OFFSET:STRUCT are what the kernel lacks, and must lie in bits that it
// calls reserved; a structure that it lacks states its size in bits, and a
// constant that it lacks is NAME=VALUE. "names" makes a table of every constant
// with the prefix. A structure may gain fields in several files; the first in
// alphabetical order declares its type.
package main

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

func main() {
	btfDir := flag.String("btf", "/sys/kernel/btf", "folder with the BTF of vmlinux, mlx5_core and mlx5_ib")
	check := flag.Bool("check", false, "write nothing, and fail if a generated file differs")
	flag.Parse()
	if err := run(*btfDir, flag.Arg(0), *check); err != nil {
		fmt.Fprintln(os.Stderr, "gen:", err)
		os.Exit(1)
	}
}

func run(btfDir, dir string, check bool) error {
	layouts, err := filepath.Glob(filepath.Join(dir, "*.layout"))
	if err != nil || len(layouts) == 0 {
		return errors.Join(fmt.Errorf("no layout files in %q", dir), err)
	}
	k, err := loadKernel(btfDir)
	if err != nil {
		return err
	}
	g := generator{kernel: k, declared: map[string]bool{}}
	for _, layout := range layouts {
		text, err := os.ReadFile(layout)
		if err != nil {
			return err
		}
		code, err := g.file(filepath.Base(layout), string(text))
		if err != nil {
			return fmt.Errorf("%s: %w", layout, err)
		}
		if err := deliver(strings.TrimSuffix(layout, ".layout")+"_gen.go", code, check); err != nil {
			return err
		}
	}
	return nil
}

func deliver(path string, code []byte, check bool) error {
	if !check {
		return os.WriteFile(path, code, 0o644)
	}
	have, err := os.ReadFile(path)
	if err == nil && !bytes.Equal(have, code) {
		err = fmt.Errorf("%s differs from what this kernel's BTF gives", path)
	}
	return err
}
