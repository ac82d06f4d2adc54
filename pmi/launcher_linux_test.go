package pmi_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/pmi"
	"github.com/gouct/gouct/test/launchtest"
	"github.com/gouct/gouct/ucs"
)

const rankVariable = "GOUCT_TEST_PMI_RANK"

func TestMain(m *testing.M) {
	if os.Getenv(rankVariable) == "" {
		os.Exit(m.Run())
	}
	if err := runRank(context.Background()); err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
}

var (
	// Sizes on both sides of where a value takes a second entry.
	sizes = []int{0, 1, 2, 3, 572, 573, 574, 1200, 70000}
	keys  = []string{"", "plain", "a b=c;d\n\x00", strings.Repeat("long", 100)}
)

func value(rank, round, i int) []byte {
	b := make([]byte, sizes[i])
	_, _ = rand.NewChaCha8([32]byte{byte(rank), byte(round), byte(i)}).Read(b)
	return b
}

func key(round, i int) string { return fmt.Sprint(keys[i%len(keys)], round, " ", i) }

func runRank(ctx context.Context) error {
	c, err := pmi.Connect(ctx)
	if err != nil {
		return err
	}
	if _, err := pmi.Connect(ctx); !errors.Is(err, ucs.ErrInvalid) {
		return fmt.Errorf("a second Connect gave %w", err)
	}
	for round := range 2 {
		for i := range sizes {
			if err := c.Put(ctx, key(round, i), value(c.Rank(), round, i)); err != nil {
				return err
			}
		}
		if err := errors.Join(c.Barrier(ctx), checkAll(ctx, c, round), c.Barrier(ctx)); err != nil {
			return err
		}
	}
	fmt.Printf("rank %d of %d is done\n", c.Rank(), c.Size())
	return c.Close()
}

func checkAll(ctx context.Context, c *pmi.Client, round int) error {
	for rank := range c.Size() {
		for i := range sizes {
			got, err := c.Get(ctx, rank, key(round, i))
			if err != nil || !bytes.Equal(got, value(rank, round, i)) {
				return errors.Join(err, fmt.Errorf("value %d of rank %d is wrong", i, rank))
			}
		}
		if _, err := c.Get(ctx, rank, "absent"); !errors.Is(err, pmi.ErrNotFound) {
			return fmt.Errorf("an absent key gave %w", err)
		}
	}
	return nil
}

func job(flags ...string) launchtest.Job {
	return launchtest.Job{Ranks: 4, Command: []string{os.Args[0]}, Env: []string{rankVariable + "=1"}, Flags: flags}
}

func requireAllDone(t *testing.T, out string, err error) {
	require.NoError(t, err, out)
	for rank := range 4 {
		require.Contains(t, out, fmt.Sprintf("rank %d of 4 is done\n", rank))
	}
}

func TestUnderMpiexec(t *testing.T) {
	for name, flags := range map[string][]string{
		"inherited socket": nil,
		"port":             {"-pmi-port"},
		"two proxies":      {"-hosts", "localhost,127.0.0.1"},
		"inside srun":      {"-genv", "PMI_JOBID", "1.0"},
	} {
		t.Run(name, func(t *testing.T) {
			out, err := job(flags...).Mpiexec(t)
			requireAllDone(t, out, err)
		})
	}
}

func TestUnderSrun(t *testing.T) {
	t.Parallel()
	out, err := job("--mpi=pmi2").Srun(t)
	requireAllDone(t, out, err)
}

func TestSrunWithoutPMIIsAnError(t *testing.T) {
	t.Parallel()
	out, err := job("--mpi=none").Srun(t)
	require.Error(t, err, out)
	require.Contains(t, out, "run srun with --mpi=pmi2")
}

func Example() {
	ctx := context.Background()
	job, err := pmi.Connect(ctx)
	if err != nil {
		panic(err)
	}
	defer func() { _ = job.Close() }()

	if err := errors.Join(job.Put(ctx, "address", []byte("here")), job.Barrier(ctx)); err != nil {
		panic(err)
	}
	next := (job.Rank() + 1) % job.Size()
	address, err := job.Get(ctx, next, "address")
	fmt.Printf("rank %d is %s (%v)\n", next, address, err)
	// Output: rank 0 is here (<nil>)
}
