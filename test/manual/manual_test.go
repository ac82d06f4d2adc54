//go:build linux

// Package manual checks that the documentation is true where a machine can tell.
package manual

import (
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
)

const root = "../.."

func read(t *testing.T, path string) string {
	content, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(content)
}

func TestProgramsPrintWhatTheySay(t *testing.T) {
	for page, count := range map[string]int{"README.md": 1, "docs/tutorial.md": 4} {
		programs := regexp.MustCompile("(?s)```go\n(package main.*?)```").FindAllStringSubmatch(read(t, filepath.Join(root, page)), -1)
		require.Len(t, programs, count, page)
		for _, program := range programs {
			t.Run(page, func(t *testing.T) {
				t.Parallel()
				runProgram(t, program[1])
			})
		}
	}
}

func runProgram(t *testing.T, program string) {
	file := filepath.Join(t.TempDir(), "main.go")
	require.NoError(t, os.WriteFile(file, []byte(program), 0o600))
	run := exec.CommandContext(t.Context(), testenv.NeedProgram(t, "go"), "run", file)
	run.Env = append(os.Environ(), "CGO_ENABLED=0")
	output, err := run.CombinedOutput()
	require.NoError(t, err, "%s", output)
	require.Contains(t, program, ") // "+string(output))
}

func TestLinksLeadSomewhere(t *testing.T) {
	pages, err := fs.Glob(os.DirFS(root), "docs/*.md")
	require.NoError(t, err)
	link, punctuation := regexp.MustCompile(`\]\(([^):# ]*)(?:#([^)]*))?\)`), regexp.MustCompile(`[^\w\n# -]`)
	for _, page := range append(pages, "README.md", "CHANGELOG.md") {
		page = filepath.Join(root, page)
		for _, match := range link.FindAllStringSubmatch(read(t, page), -1) {
			target, heading := page, match[2]
			if match[1] != "" {
				target = filepath.Join(filepath.Dir(page), match[1])
			}
			_, err := os.Stat(target)
			if assert.NoError(t, err, page) && heading != "" {
				slugs := strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(read(t, target)), ""), " ", "-")
				assert.True(t, strings.Contains(slugs, "#-"+heading+"\n"), "%s links to %s", page, match[0])
			}
		}
	}
}
