// Package consul detects Nomad clients that share a Consul agent. Each removes
// from that agent every task's service that it did not register itself, so the
// services of both come and go, and neither logs why.
package consul

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"podns/cluster"
)

// clientPrefix begins the id under which a Nomad client advertises itself, whatever
// its client_service_name. A server removes nothing, so it may share an agent.
const clientPrefix = "_nomad-client-"

// SharedError names the Nomad clients of one Consul agent, by their HTTP addresses.
type SharedError struct {
	Consul  string
	Clients []string
}

func (e *SharedError) Error() string {
	return fmt.Sprintf("the Nomad clients at %s share the Consul agent at %s, and will delete each other's services: "+
		"give each its own Consul agent, and name that in its consul.address", strings.Join(e.Clients, " and "), e.Consul)
}

type service struct {
	Address string
	Port    int
}

type check struct{ ServiceID, Status, Output string }

// CheckSharing returns a [*SharedError] if more than one live Nomad client has
// registered with an agent. Any other error means that it could not tell.
func CheckSharing(ctx context.Context, agent cluster.Endpoint) error {
	services, err := get[map[string]service](ctx, agent, "/v1/agent/services")
	if err != nil {
		return fmt.Errorf("list Consul's services: %w", err)
	}
	checks, err := get[map[string]check](ctx, agent, "/v1/agent/checks")
	if err != nil {
		return fmt.Errorf("list Consul's checks: %w", err)
	}
	// A client that was killed stays registered. A new check is critical too, but has no output.
	for _, c := range checks {
		if c.Status == "critical" && c.Output != "" {
			delete(services, c.ServiceID)
		}
	}
	var clients []string
	for id, s := range services {
		if strings.HasPrefix(id, clientPrefix) {
			clients = append(clients, net.JoinHostPort(s.Address, strconv.Itoa(s.Port)))
		}
	}
	// One client has a second id after its tags or its service's name were changed.
	slices.Sort(clients)
	if clients = slices.Compact(clients); len(clients) > 1 {
		return &SharedError{Consul: agent.Address, Clients: clients}
	}
	return nil
}

// get reads a path of the agent's API. If the agent declines, the error is a [*cluster.Refusal].
func get[T any](ctx context.Context, agent cluster.Endpoint, path string) (answer T, err error) {
	const patience, maxAnswer, maxMessage = 30 * time.Second, 64 << 20, 8 << 10
	transport, base, err := agent.Transport()
	if err != nil {
		return answer, err
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, base.JoinPath(path).String(), http.NoBody)
	if err != nil {
		return answer, err
	}
	if agent.Token != "" {
		request.Header.Set("Authorization", "Bearer "+agent.Token)
	}
	response, err := (&http.Client{Transport: transport}).Do(request)
	if err != nil {
		return answer, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		message, _ := io.ReadAll(io.LimitReader(response.Body, maxMessage)) // the status is enough without it
		return answer, &cluster.Refusal{Status: response.StatusCode, Message: strings.TrimSpace(string(message))}
	}
	if err := json.NewDecoder(io.LimitReader(response.Body, maxAnswer)).Decode(&answer); err != nil {
		return answer, fmt.Errorf("decode the answer of %s: %w", agent.Address, err)
	}
	return answer, nil
}
