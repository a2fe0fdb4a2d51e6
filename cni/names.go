package cni

import (
	"slices"
	"strconv"
	"strings"

	"github.com/containernetworking/cni/pkg/utils"

	"podns/internal/final"
)

// CheckInterfaceName accepts a name that a job may give to an interface. Linux takes more
// characters, but the name also becomes part of an environment variable's.
func CheckInterfaceName(name string) error {
	const (
		allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_"
		remedy  = "use up to 15 letters, digits and hyphens"
	)
	if err := utils.ValidateInterfaceName(name); err != nil {
		return final.Errorf("%q is not the name of an interface: %s (%s)", name, remedy, err.Msg)
	}
	if strings.Trim(name, allowed) != "" || strings.Trim(name, ".") == "" {
		return final.Errorf("%q is not the name of an interface: %s", name, remedy)
	}
	return nil
}

// NameInterfaces gives each network an interface of its own, beside loopback, eth0 and any
// other links that the pod has. A name in use must be refused here: its ADD would fail,
// and the DEL after it remove the wrong link.
func NameInterfaces(networks []Network, links []string) ([]Network, error) {
	networks, taken := slices.Clone(networks), append([]string{"lo", Primary}, links...)
	for _, n := range networks {
		if n.Interface == "" {
			continue
		}
		if err := CheckInterfaceName(n.Interface); err != nil {
			return nil, err
		}
		if slices.Contains(taken, n.Interface) {
			return nil, final.Errorf("network %q: interface %q is taken: choose another name", n.Name, n.Interface)
		}
		taken = append(taken, n.Interface)
	}
	next := 1
	for i := range networks {
		for ; networks[i].Interface == ""; next++ {
			if name := "net" + strconv.Itoa(next); !slices.Contains(taken, name) {
				networks[i].Interface = name
			}
		}
	}
	return networks, nil
}
