package cni

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/invoke"

	"podns/internal/final"
)

// A catalog is the configuration directory at one moment.
type catalog struct {
	dir   string
	files []file
}

type file struct {
	path string
	name string // of the network; empty if the file is too broken to tell
	list *libcni.NetworkConfigList
	err  error
}

func readCatalog(cfg Config) (catalog, error) {
	c := catalog{dir: cfg.ConfigDir}
	entries, err := os.ReadDir(c.dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return c, final.Errorf("read cni.config_dir: %w", err)
	}
	for _, entry := range entries {
		extension := strings.ToLower(filepath.Ext(entry.Name()))
		if entry.IsDir() || strings.HasPrefix(entry.Name(), ".") ||
			!slices.Contains([]string{".conflist", ".conf", ".json"}, extension) {
			continue
		}
		f := file{path: filepath.Join(c.dir, entry.Name())}
		data, err := os.ReadFile(f.path)
		if err == nil {
			f.name, f.list, err = parse(data, cfg.Vars)
		}
		if err != nil {
			f.err = final.Errorf("%s: %w", f.path, err)
		}
		c.files = append(c.files, f)
	}
	return c, nil
}

// spelling returns a network's name as its file has it. Jobs name networks in any
// letter case; where files differ only in that, the exact name wins.
func (c catalog) spelling(name string) string {
	spelling := name
	for _, f := range c.files {
		if f.name == name {
			return name
		}
		if strings.EqualFold(f.name, name) {
			spelling = f.name
		}
	}
	return spelling
}

func (c catalog) find(name string) (*libcni.NetworkConfigList, error) {
	name = c.spelling(name)
	var (
		found    []file
		others   []string
		nameless []error
	)
	for _, f := range c.files {
		switch f.name {
		case "":
			nameless = append(nameless, fmt.Errorf("it may be in %w", f.err))
		case name:
			found = append(found, f)
		default:
			others = append(others, f.name)
		}
	}
	switch len(found) {
	case 0:
		missing := final.Errorf(`no file in %s has this "name" (found: %s)`, c.dir, cmp.Or(strings.Join(others, ", "), "none"))
		return nil, errors.Join(missing, errors.Join(nameless...))
	case 1:
		return found[0].list, found[0].err
	default:
		return nil, final.Errorf("both %s and %s define it: rename or remove one", found[0].path, found[1].path)
	}
}

func findPlugin(name string, path []string) (string, error) {
	program, err := invoke.FindInPath(name, path)
	if err != nil {
		return "", final.Errorf("plugin %q is not in %s: install it there, or change cni.path", name, strings.Join(path, ":"))
	}
	return program, nil
}

// findPlugins checks that every program a network needs is installed.
func findPlugins(list *libcni.NetworkConfigList, path []string) error {
	var errs []error
	for _, plugin := range list.Plugins {
		for _, name := range []string{plugin.Network.Type, plugin.Network.IPAM.Type} {
			if name != "" {
				_, err := findPlugin(name, path)
				errs = append(errs, err)
			}
		}
	}
	return errors.Join(errs...)
}

// Inspect returns all that is wrong with the configuration: bad files, unknown
// variables, missing networks, and plugins that are missing or too old.
func Inspect(cfg Config) []error {
	c, err := readCatalog(cfg)
	if err != nil {
		return []error{err}
	}
	var errs []error
	names := slices.Clone(cfg.Chain)
	for _, f := range c.files {
		if f.name == "" {
			errs = append(errs, f.err)
		} else {
			names = append(names, f.name)
		}
	}
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		list, err := c.find(name)
		if err == nil {
			err = findPlugins(list, cfg.Path)
		}
		if err == nil {
			err = checkVersions(list, cfg)
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("network %q: %w", name, err))
		}
	}
	return errs
}

func checkVersions(list *libcni.NetworkConfigList, cfg Config) error {
	run := &runner{timeout: cfg.Timeout}
	client := libcni.NewCNIConfig(cfg.Path, run)
	var errs []error
	for _, plugin := range list.Plugins {
		name := plugin.Network.Type
		info, err := client.GetVersionInfo(context.Background(), name)
		if err != nil {
			errs = append(errs, fmt.Errorf("plugin %q: VERSION: %w", name, err))
		} else if versions := info.SupportedVersions(); !slices.Contains(versions, list.CNIVersion) {
			errs = append(errs, final.Errorf(`plugin %q does not speak CNI %s: upgrade it, or set "cniVersion" to one of %s`,
				name, list.CNIVersion, strings.Join(versions, ", ")))
		}
	}
	return errors.Join(errs...)
}
