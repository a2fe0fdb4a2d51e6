package builtin

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"podns/internal/final"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/cni/pkg/version"
)

// Conflist makes the built-in network available to Nomad as mode "cni/podns".
const Conflist = `{"cniVersion": "1.0.0", "name": "podns", "plugins": [{"type": "podns", "capabilities": {"portMappings": true}}]}`

// Main is the CNI plugin. It serves the command in CNI_COMMAND and exits.
func Main() {
	if os.Getenv("CNI_COMMAND") == sweepCommand {
		if err := sweepMain(); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		os.Exit(0)
	}
	sweepInBackground = true
	skel.PluginMainFuncs(skel.CNIFuncs{
		Add:    command((*request).add),
		Del:    command((*request).del),
		Check:  command((*request).check),
		GC:     command((*request).gc),
		Status: command((*request).status),
	}, version.PluginSupports("0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"), "podns: the built-in network")
	os.Exit(0)
}

// A request is one call of the plugin. Keys of the conflist are decoded only when
// they are needed, so that a mistake in them cannot fail a DEL.
type request struct {
	*skel.CmdArgs
	conf types.PluginConf
}

func command(serve func(*request) error) func(*skel.CmdArgs) error {
	return func(args *skel.CmdArgs) error {
		r := &request{CmdArgs: args}
		if err := json.Unmarshal(args.StdinData, &r.conf); err != nil {
			return types.NewError(types.ErrDecodingFailure, "decode the configuration", err.Error())
		}
		err := serve(r)
		if final.Is(err) {
			return types.NewError(types.ErrInvalidNetworkConfig, err.Error(), "")
		}
		return err
	}
}

// network returns the one that the conflist asks for, and the pod's ports.
func (r *request) network() (*Network, []Port, error) {
	var keys struct {
		Settings
		RuntimeConfig struct {
			PortMappings []Port `json:"portMappings"` // Nomad capitalises their keys, which json forgives
		} `json:"runtimeConfig"`
	}
	if err := json.Unmarshal(r.StdinData, &keys); err != nil {
		return nil, nil, final.Errorf("network %q: %w", r.conf.Name, err)
	}
	if r.conf.IPAM.Type != "" {
		return nil, nil, final.Errorf(`network %q: podns assigns addresses itself: replace "ipam" with "subnets"`, r.conf.Name)
	}
	settings, err := reconcile(keys.Settings)
	if err != nil {
		return nil, nil, fmt.Errorf("network %q: %w", r.conf.Name, err)
	}
	return &Network{settings: settings.normal(), name: r.conf.Name}, keys.RuntimeConfig.PortMappings, nil
}

// reconcile completes a conflist's keys from the driver's settings. A conflist that
// names another bridge is a network of its own.
func reconcile(keys Settings) (Settings, error) {
	driver, err := readRecord[published](publishedPath)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return keys, nil
	case err != nil:
		return keys, err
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

func (r *request) add() error {
	n, ports, err := r.network()
	if err != nil {
		return err
	}
	result := &types100.Result{CNIVersion: types100.ImplementedSpecVersion}
	if err = version.ParsePrevResult(&r.conf); err == nil && r.conf.PrevResult != nil {
		result, err = types100.NewResultFromResult(r.conf.PrevResult)
	}
	if err != nil {
		return types.NewError(types.ErrDecodingFailure, "decode prevResult", err.Error())
	}
	addrs, err := n.Add(Attachment{ID: r.ContainerID, NetNS: r.Netns, Interface: r.IfName, Ports: ports})
	if err != nil {
		return err
	}

	b, l := &bridge{name: n.settings.Bridge}, &lease{ID: r.ContainerID, Addrs: addrs}
	result.Interfaces = append(result.Interfaces,
		&types100.Interface{Name: b.name, Mac: hardwareAddr(b.name).String()},
		&types100.Interface{Name: b.vethName(l), Mac: hardwareAddr(b.vethName(l)).String()},
		&types100.Interface{Name: r.IfName, Mac: l.mac().String(), Sandbox: r.Netns})
	for _, addr := range addrs {
		result.IPs = append(result.IPs, &types100.IPConfig{
			Interface: new(len(result.Interfaces) - 1), Address: *ipNet(addr.Prefix), Gateway: addr.Gateway.AsSlice(),
		})
		result.Routes = append(result.Routes, &types.Route{Dst: *everywhere(addr), GW: addr.Gateway.AsSlice()})
	}
	if !r.conf.DNS.IsEmpty() {
		result.DNS = r.conf.DNS
	}
	return types.PrintResult(result, r.conf.CNIVersion)
}

func (r *request) owns(l *lease) bool {
	return l.damaged() || (l.Network == r.conf.Name && l.Interface == r.IfName)
}

func (r *request) del() error {
	return eachLease(r.ContainerID, func(b *bridge, l *lease) error {
		if !r.owns(l) {
			return nil
		}
		return b.release(l)
	})
}

// check repairs what it can on the host's side before it judges the pod, because
// Nomad answers a failure by replacing the namespace under running tasks.
func (r *request) check() error {
	p, err := openPod(r.Netns)
	if err != nil {
		return err
	}
	defer p.close()
	var unknown error = types.NewError(types.ErrUnknownContainer, fmt.Sprintf("pod %q is not on network %q", r.ContainerID, r.conf.Name), "")
	err = eachLease(r.ContainerID, func(b *bridge, l *lease) error {
		if !r.owns(l) {
			return nil
		}
		unknown = nil
		settings := b.setup.Settings
		if !b.ready() {
			n, _, err := r.network()
			if err != nil {
				return err
			}
			settings, settings.Bridge = n.settings, b.name
		}
		if err := b.prepare(settings); err != nil {
			return err
		}
		return cmp.Or(b.checkVeth(l, p), b.forward(l.Bindings))
	})
	return cmp.Or(err, unknown)
}

// gc releases this network's leases that the runtime no longer knows.
func (r *request) gc() error {
	return eachBridge(func(b *bridge) error {
		return b.releaseAll(func(l *lease) bool {
			return l.Network == r.conf.Name &&
				!slices.Contains(r.conf.ValidAttachments, types.GCAttachment{ContainerID: l.ID, IfName: l.Interface})
		})
	})
}

// status says whether an ADD could succeed.
func (r *request) status() error {
	n, _, err := r.network()
	if err == nil {
		err = n.available()
	}
	if err != nil {
		return types.NewError(types.ErrPluginNotAvailable, err.Error(), "")
	}
	return nil
}

func (n *Network) available() error {
	if err := n.settings.Validate(); err != nil {
		return err
	}
	b, err := openBridge(n.settings.Bridge)
	if err != nil {
		return err
	}
	defer b.close()
	if !b.setup.Settings.equal(n.settings) {
		return checkOverlap(n.settings)
	}
	_, full := b.freeSlot(n.settings)
	if full == nil {
		return nil
	}
	leases, err := b.leases()
	if err != nil || slices.ContainsFunc(leases, b.dead) {
		return err
	}
	return full
}
