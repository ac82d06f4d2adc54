package catalog

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/mlx5"
	"github.com/gouct/gouct/uct/verbs"
)

// WithPath returns an RDMA transport with the given choice of GID, service level,
// traffic class and so on.
func WithPath(t uct.Transport, path devx.PathOptions) (uct.Transport, error) {
	switch t := t.(type) {
	case verbs.Transport:
		t.Path = path
		return t, nil
	case verbs.UD:
		t.Path = path
		return t, nil
	}
	return withHardware(t, "a GID, service level or traffic class", func(h *mlx5.Hardware) { h.Path = path })
}

// modelTraits are the ways in which the model can differ from its default.
var modelTraits = map[string]func(*mlx5sim.Config){
	"roce":               func(c *mlx5sim.Config) { c.RoCE = true },
	"big-endian-atomics": func(c *mlx5sim.Config) { c.BigEndianAtomics = true },
	"plain-cqe-replies":  func(c *mlx5sim.Config) { c.PlainCQEReplies = true },
	"adaptive-routing":   func(c *mlx5sim.Config) { c.AdaptiveRouting = true },
	"no-forced-order":    func(c *mlx5sim.Config) { c.NoForcedOrder = true },
	"relaxed-keys-only":  func(c *mlx5sim.Config) { c.RelaxedKeysOnly = true },
}

// ModelTraits returns what WithModel takes. Each names a field of mlx5sim.Config.
func ModelTraits() []string { return slices.Sorted(maps.Keys(modelTraits)) }

// WithModel returns an mlx5 transport whose model has the given traits, in any case.
func WithModel(t uct.Transport, traits []string) (uct.Transport, error) {
	var config mlx5sim.Config
	for _, trait := range traits {
		set := modelTraits[strings.ToLower(strings.TrimSpace(trait))]
		if set == nil {
			return nil, fmt.Errorf("the model has no trait %q: choose from %s", trait, strings.Join(ModelTraits(), ", "))
		}
		set(&config)
	}
	return withHardware(t, "a model", func(h *mlx5.Hardware) { h.Sim = modelOpener(config) })
}

func withHardware(t uct.Transport, what string, change func(*mlx5.Hardware)) (uct.Transport, error) {
	switch t := t.(type) {
	case mlx5.Transport:
		change(&t.Hardware)
		return t, nil
	case mlx5.DC:
		change(&t.Hardware)
		return t, nil
	case mlx5.UD:
		change(&t.Hardware)
		return t, nil
	}
	return nil, fmt.Errorf("%s does not have %s: %w", t.Name(), what, errors.ErrUnsupported)
}
