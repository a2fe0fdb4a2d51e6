// Package discovery lets a pod find the services of Nomad's own provider: by
// name through DNS, on fixed loopback ports, and listed in a file.
//
// The driver runs [ServeCatalog] once for the node. Each pod's shim calls [Start]
// from the host's network namespace, and goes on serving what it last heard while
// the driver is away.
package discovery

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/hashicorp/go-hclog"

	"podns/netns"
	"podns/shim/discovery/catalog"
	"podns/shim/discovery/resolver"
)

// DefaultDomain is the domain of services unless the operator names another.
const DefaultDomain = "service.nomad"

// CheckDomain reports whether a name can be the domain of services.
func CheckDomain(domain string) error { return resolver.CheckDomain(domain) }

// CatalogConfig says how to reach the Nomad agent.
type CatalogConfig = catalog.Config

// ServeCatalog serves the node's shims on a socket that only the caller's user
// can use, until ctx ends. It leaves Nomad alone until a pod looks something up.
func ServeCatalog(ctx context.Context, config CatalogConfig, socketPath string, log hclog.Logger) error {
	return catalog.Serve(ctx, config, socketPath, log)
}

// Probe reports whether the catalog can be read, and if not, what to set.
func Probe(ctx context.Context, config CatalogConfig) error {
	return catalog.Probe(ctx, config)
}

// PodConfig says what one pod is given.
type PodConfig struct {
	// NetNS is the path of the pod's network namespace, with loopback up. It is
	// empty on the host's network, where there is only the catalog file.
	NetNS string `json:"netns,omitempty"`
	// DNS runs a resolver in NetNS.
	DNS bool `json:"dns,omitempty"`
	// Namespace is the pod's own Nomad namespace, and Lookups are the others in
	// which it may find services, or "*".
	Namespace     string     `json:"namespace"`
	Lookups       []string   `json:"lookups,omitempty"`
	Domain        string     `json:"domain,omitempty"`
	CatalogSocket string     `json:"catalog_socket"`
	Upstreams     []Upstream `json:"upstreams,omitempty"`
	// Catalog names the namespaces that are listed in podns/services.json under
	// AllocDir, which tasks can write. "*" is all that are granted.
	Catalog  []string `json:"catalog,omitempty"`
	AllocDir string   `json:"alloc_dir,omitempty"`
}

func (c PodConfig) grants() catalog.Grants {
	return append(catalog.Grants{c.Namespace}, c.Lookups...)
}

func (c PodConfig) validate() error {
	if c.NetNS == "" && len(c.Upstreams) > 0 {
		return errors.New(`podns_upstreams needs a pod with its own network: give the group network mode "bridge", or the task network_mode = "pod"`)
	}
	for _, u := range c.Upstreams {
		if !c.grants().Allow(cmp.Or(u.Namespace, c.Namespace)) {
			return fmt.Errorf("podns_upstreams %q needs lookups = [%q] in an allow block", u, u.Namespace)
		}
	}
	for _, namespace := range c.Catalog {
		if namespace != catalog.All && !c.grants().Allow(namespace) {
			return fmt.Errorf("podns_catalog needs lookups = [%q] in an allow block", namespace)
		}
	}
	return nil
}

// Pod is the running discovery of one pod.
type Pod struct {
	config   PodConfig
	event    func(message string)
	services *catalog.Client
	dialer   *podDialer
	dns      *nameServer // nil without a resolver
	stop     context.CancelFunc
	tasks    sync.WaitGroup
}

// Start sets up a pod's discovery, also where an earlier one was killed. When it
// returns, every port listens and the catalog file exists; it waits for neither
// the driver nor Nomad. Later trouble is told to event, from any goroutine.
func Start(config PodConfig, event func(message string)) (_ *Pod, err error) {
	if err := config.validate(); err != nil {
		return nil, err
	}
	config.Domain = cmp.Or(config.Domain, DefaultDomain)
	ctx, stop := context.WithCancel(context.Background())
	p := &Pod{config: config, event: event, dialer: &podDialer{netNS: config.NetNS}, stop: stop}
	p.services = catalog.NewClient(config.CatalogSocket, config.grants(), func(reason string) {
		event("Service discovery cannot read Nomad's catalog: " + reason)
	})
	defer func() {
		if err != nil {
			p.Close()
		}
	}()

	if config.NetNS != "" && (config.DNS || len(config.Upstreams) > 0) {
		if err := netns.Do(config.NetNS, func() error { return p.listen(ctx) }); err != nil {
			return nil, err
		}
	}
	if len(config.Catalog) > 0 {
		if err := ensureCatalogFile(config.AllocDir); err != nil {
			return nil, err
		}
		p.tasks.Go(func() { p.keepCatalogFile(ctx) })
	}
	return p, nil
}

// listen runs in the pod's network namespace. Upstreams come first, since their
// ports are the job's choice and the resolver can take any.
func (p *Pod) listen(ctx context.Context) (err error) {
	if err := p.serveUpstreams(ctx); err != nil {
		return err
	}
	if p.config.DNS {
		p.dns, err = startNameServer(p.config, p.services, p.dialer)
	}
	return err
}

// Close stops serving and ends the upstreams' connections. It leaves the catalog
// file, which ends with its directory.
func (p *Pod) Close() {
	p.stop()
	if p.dns != nil {
		p.dns.close()
	}
	p.tasks.Wait()
	p.services.Close()
	p.dialer.close()
}

// Stats counts a pod's DNS queries since [Start].
type Stats struct {
	// Answered were in the domain of services, whether found or not, or for a service's short name.
	Answered uint64 `json:"answered"`
	// Forwarded were answered by another server.
	Forwarded uint64 `json:"forwarded"`
	// Failed were malformed, over a limit, or answered by no server.
	Failed uint64 `json:"failed"`
}

// Queries is the number of all queries.
func (s Stats) Queries() uint64 { return s.Answered + s.Forwarded + s.Failed }

// Stats returns the pod's counts.
func (p *Pod) Stats() Stats {
	if p.dns == nil {
		return Stats{}
	}
	return Stats(p.dns.resolver.Stats())
}
