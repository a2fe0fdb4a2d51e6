package builtin

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"podns/cni/builtin/lease"
	"podns/internal/final"
	"podns/internal/state"
)

// published is the driver's settings, for the plugin to read.
type published struct {
	state.Header
	Settings
}

// Publish makes these the settings of conflists that give none. It does not replace
// those of a newer driver, whose plugin would then stop doing what they need.
func (n *Network) Publish() error {
	if err := n.settings.Validate(); err != nil {
		return err
	}
	if _, err := state.Read[published](publishedPath); errors.Is(err, state.ErrNewer) {
		return fmt.Errorf("publish network settings: %w: upgrade again, or remove the file", err)
	}
	if err := os.MkdirAll(stateRoot, 0o700); err != nil {
		return fmt.Errorf("publish network settings: %w", err)
	}
	return state.Write(publishedPath, published{Settings: n.settings})
}

// reconcile completes a conflist's keys from the driver's settings. A conflist that
// names another bridge is a network of its own.
func reconcile(keys Settings) (Settings, error) {
	driver, err := state.Read[published](publishedPath)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return keys, nil
	case err != nil:
		return keys, lease.WithRemedy(err)
	case keys.Bridge != "" && keys.Bridge != driver.Bridge:
		return keys, nil
	}
	const remedy = `remove the key, or name another "bridge"`
	if len(keys.Subnets) > 0 && !slices.Equal(keys.normal().Subnets, driver.Subnets) {
		return keys, final.Errorf(`"subnets" is %v, but the podns driver has %v for bridge %q: %s`, keys.Subnets, driver.Subnets, driver.Bridge, remedy)
	}
	if keys.MTU != 0 && keys.MTU != driver.MTU {
		return keys, final.Errorf(`"mtu" is %d, but the podns driver has %d for bridge %q: %s`, keys.MTU, driver.MTU, driver.Bridge, remedy)
	}
	return driver.Settings, nil
}
