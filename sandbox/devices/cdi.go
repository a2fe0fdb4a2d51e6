package devices

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"tags.cncf.io/container-device-interface/pkg/cdi"

	"podns/internal/final"
	"podns/shim/api"
)

// AddCDI adds devices by the names that the specs in dirs give them. It reads those
// anew, since they change with the node's drivers.
func AddCDI(spec *specs.Spec, names, dirs []string) error {
	if len(names) == 0 {
		return nil
	}
	cache, err := cdi.NewCache(cdi.WithSpecDirs(dirs...), cdi.WithAutoRefresh(false))
	if err != nil {
		return fmt.Errorf("read CDI specs: %w", err)
	}
	before := slices.Clone(spec.Mounts)
	if _, err := cache.InjectDevices(spec, names...); err != nil {
		return final.Errorf("give the task its GPUs: %w: describe them in %s, for example with \"nvidia-ctk cdi generate --device-name-strategy=uuid\"",
			errors.Join(err, cache.Refresh()), strings.Join(dirs, " or "))
	}
	return resolveAdded(spec, before)
}

// resolveAdded resolves the sources of mounts that the node's own files added to spec.
func resolveAdded(spec *specs.Spec, before []specs.Mount) (err error) {
	for i, m := range spec.Mounts {
		known := slices.ContainsFunc(before, func(b specs.Mount) bool { return b.Source == m.Source })
		if !known && api.IsBind(m) {
			if spec.Mounts[i].Source, err = filepath.EvalSymlinks(m.Source); errors.Is(err, os.ErrNotExist) {
				return fmt.Errorf("%w: regenerate the node's CDI spec", err)
			} else if err != nil {
				return err
			}
		}
	}
	return nil
}
