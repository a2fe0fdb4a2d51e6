package cni

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"unicode"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/invoke"
	"github.com/containernetworking/cni/pkg/types"
)

// Plugins are called one by one, not through libcni's AddNetworkList and
// DelNetworkList: the first cannot start from a prevResult, and the second stops
// at a failure, which leaks what the plugins before it hold.

func newSteps(cfg Config, pod Pod, list *libcni.NetworkConfigList, iface string) ([]step, error) {
	var steps []step
	for _, plugin := range list.Plugins {
		config, err := inject(plugin.Bytes, "name", list.Name)
		if err == nil {
			config, err = inject(config, "cniVersion", list.CNIVersion)
		}
		if err == nil && plugin.Network.Capabilities["portMappings"] && len(pod.Ports) > 0 {
			config, err = inject(config, "runtimeConfig", map[string][]Port{"portMappings": pod.Ports})
		}
		if err != nil {
			return nil, fmt.Errorf("configure plugin %q: %w", plugin.Network.Type, err)
		}
		steps = append(steps, step{
			Network: list.Name, Interface: iface, Plugin: plugin.Network.Type, CNIVersion: list.CNIVersion,
			Config: config, Path: cfg.Path, PodID: pod.ID, Args: formatArgs(pod.Args), Timeout: cfg.Timeout,
		})
	}
	return steps, nil
}

// inject sets one key of a JSON object.
func inject[T any](object []byte, key string, value T) ([]byte, error) {
	fields := map[string]json.RawMessage{}
	err := json.Unmarshal(object, &fields)
	if err != nil {
		return nil, err
	}
	if fields[key], err = json.Marshal(value); err != nil {
		return nil, err
	}
	return json.Marshal(fields)
}

// formatArgs builds CNI_ARGS. The format has no escapes, so characters that could
// start another argument are replaced.
func formatArgs(args map[string]string) string {
	clean := func(r rune) rune {
		if r == ';' || r == '=' || unicode.IsControl(r) {
			return '_'
		}
		return r
	}
	pairs := []string{"IgnoreUnknown=1"}
	for _, key := range slices.Sorted(maps.Keys(args)) {
		pairs = append(pairs, strings.Map(clean, key)+"="+strings.Map(clean, args[key]))
	}
	return strings.Join(pairs, ";")
}

// add runs ADD after the result prev, which may be nil.
func (s *step) add(ctx context.Context, netnsPath string, prev types.Result) (result types.Result, err error) {
	defer s.blame("ADD", &err)
	if err := s.setResult(prev); err != nil {
		return nil, err
	}
	program, input, err := s.prepare()
	if err != nil {
		return nil, err
	}
	return invoke.ExecPluginWithResult(ctx, program, input, s.args("ADD", netnsPath), &runner{timeout: s.Timeout})
}

func (s *step) del(ctx context.Context, netnsPath string) (err error) {
	defer s.blame("DEL", &err)
	program, input, err := s.prepare()
	if err != nil {
		return err
	}
	return invoke.ExecPluginWithoutResult(ctx, program, input, s.args("DEL", netnsPath), &runner{timeout: s.Timeout})
}

// setResult stores a result in the CNI version that the step's plugin speaks.
func (s *step) setResult(result types.Result) error {
	if result == nil {
		return nil
	}
	converted, err := result.GetAsVersion(s.CNIVersion)
	if err == nil {
		s.Result, err = json.Marshal(converted)
	}
	return err
}

func (s *step) prepare() (program string, input []byte, err error) {
	if program, err = findPlugin(s.Plugin, s.Path); err != nil || s.Result == nil {
		return program, s.Config, err
	}
	input, err = inject(s.Config, "prevResult", s.Result)
	return program, input, err
}

func (s *step) args(verb, netnsPath string) *invoke.Args {
	return &invoke.Args{
		Command: verb, ContainerID: s.PodID, NetNS: netnsPath, IfName: s.Interface,
		PluginArgsStr: s.Args, Path: strings.Join(s.Path, ":"),
	}
}

func (s *step) blame(verb string, err *error) {
	if *err != nil {
		*err = fmt.Errorf("network %q on %s: plugin %q: %s: %w", s.Network, s.Interface, s.Plugin, verb, *err)
	}
}
