// Package catalog carries the services of Nomad's own provider to the pods of a node.
//
// The driver runs [Serve], which alone talks to the agent. Each shim holds a
// [Client], which subscribes to what its pod has asked for and keeps the last
// answers for as long as the driver or the agent is away.
package catalog

// The protocol is a stream of JSON values in each direction of a unix socket. A
// client sends a hello and then requests. The server sends an update for each
// topic as soon as it is known, and again whenever it changes.
//
// Shims outlive upgrades, so the server must go on speaking every version that
// was ever released. A field that old shims may ignore needs no new version.
const protocolVersion = 1

type hello struct {
	Version int `json:"version"`
}

// A topic is the instances of a service; without Service, the names of the
// services in a namespace; and without either, the names of the namespaces.
// Names are spelled exactly as in Nomad.
type topic struct {
	Namespace string `json:"namespace,omitempty"`
	Service   string `json:"service,omitempty"`
}

type request struct {
	Topic topic `json:"topic"`
	Drop  bool  `json:"drop,omitempty"`
}

// An update holds the whole of a topic, or the reason why it cannot be read.
type update struct {
	Topic     topic      `json:"topic"`
	Names     []string   `json:"names,omitempty"`
	Instances []Instance `json:"instances,omitempty"`
	Error     string     `json:"error,omitempty"`
}

// Instance is one registration of a service.
type Instance struct {
	// Address is an IP address, unless the job gave a host name or nothing.
	Address    string   `json:"address"`
	Port       uint16   `json:"port,omitempty"`
	Tags       []string `json:"tags,omitempty"`
	Job        string   `json:"job,omitempty"`
	Alloc      string   `json:"alloc,omitempty"`
	Node       string   `json:"node,omitempty"`
	Datacenter string   `json:"datacenter,omitempty"`
}

// signal leaves a token in a channel of capacity one, unless one is waiting.
func signal(ch chan<- struct{}) {
	select {
	case ch <- struct{}{}:
	default:
	}
}
