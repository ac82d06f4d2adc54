package testenv

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestInternalPackagesImportNothingAboveThem(t *testing.T) {
	const module = "github.com/gouct/gouct/"
	out, err := exec.CommandContext(t.Context(), "go", "list", "-deps", module+"internal/...").Output()
	require.NoError(t, err)
	require.Contains(t, string(out), module+"internal/mem\n")
	for _, path := range strings.Fields(string(out)) {
		if name, ours := strings.CutPrefix(path, module); ours && name != "ucs" {
			require.True(t, strings.HasPrefix(name, "internal/"), "a package under internal/ depends on %s", name)
		}
	}
}
