package guest

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
)

// WithUCX returns the machine with ucx_perftest and ucx_info on its PATH. They
// come from the conda-forge environment that GOUCT_UCX names on the host, which
// holds every library that they need.
func (m Machine) WithUCX(t *testing.T) Machine {
	if Inside() {
		return m
	}
	prefix, err := filepath.Abs(os.Getenv("GOUCT_UCX"))
	require.NoError(t, err)
	if _, err := os.Stat(filepath.Join(prefix, "bin/ucx_perftest")); err != nil {
		testenv.Missing(t, "UCX: run `micromamba create -p DIR -c conda-forge ucx`, and set GOUCT_UCX=DIR")
	}
	shares := map[string]string{prefix: prefix} // the programs have the path built in
	maps.Copy(shares, m.Shares)
	m.Shares = shares
	m.Setup += fmt.Sprintf("\nln -s %s/bin/ucx_{perftest,info} /usr/local/bin/\n", quote(prefix))
	return m
}
