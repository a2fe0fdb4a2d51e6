package registry

import (
	"net"
	"net/url"
	"testing"

	"podns/internal/final"
)

// A registry that is found through Consul has no name while it is unhealthy.
func TestUnknownHostMayComeBack(t *testing.T) {
	missing := &net.DNSError{Err: "no such host", Name: "registry.service.consul", IsNotFound: true}
	err := new(Client).explain(&url.Error{Op: "Get", Err: &net.OpError{Op: "dial", Err: missing}})
	if final.Is(err) {
		t.Errorf("final: %v", err)
	}
}
