package ucx_test

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// A program must not come to speak UCX's unguarded protocol by importing something else.
func TestNoOtherPackageImportsUCX(t *testing.T) {
	t.Parallel()
	const module = "github.com/gouct/gouct/"
	out, err := exec.CommandContext(t.Context(), "go", "list", "-f", `{{.ImportPath}} {{join .Imports " "}}`, module+"...").Output()
	require.NoError(t, err)
	require.Contains(t, string(out), module+"ucp ")
	for line := range strings.Lines(string(out)) {
		name, imports, _ := strings.Cut(strings.TrimPrefix(line, module), " ")
		if top, _, _ := strings.Cut(name, "/"); top != "ucx" && top != "examples" && top != "test" {
			require.NotContains(t, imports, module+"ucx", name)
		}
	}
}
