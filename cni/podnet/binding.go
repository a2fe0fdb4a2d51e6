package podnet

import (
	"net/netip"
	"slices"
)

// Binding is a [Port] in one address family, with the pod's address filled in.
type Binding struct {
	Protocol uint8          `json:"protocol"`
	Host     netip.AddrPort `json:"host"` // 0.0.0.0 and :: are every address of the family
	Pod      netip.AddrPort `json:"pod"`
}

// SamePort reports whether both have one protocol and host port, on whatever address.
func (x Binding) SamePort(y Binding) bool {
	return x.Protocol == y.Protocol && x.Host.Port() == y.Host.Port()
}

// Overlaps reports whether one packet could match both.
func (x Binding) Overlaps(y Binding) bool {
	a, b := x.Host.Addr(), y.Host.Addr()
	return x.SamePort(y) && a.Is4() == b.Is4() && (a == b || a.IsUnspecified() || b.IsUnspecified())
}

// Without returns the bindings of list that are not in other.
func Without(list, other []Binding) []Binding {
	return slices.DeleteFunc(slices.Clone(list), func(x Binding) bool { return slices.Contains(other, x) })
}
