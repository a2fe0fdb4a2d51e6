package catalog

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"
)

const (
	// maxConnections includes the one blocking query. An agent accepts 100 from
	// one address, and the nomad command needs some of them.
	maxConnections = 5
	requestTimeout = 10 * time.Second
	blockingWait   = 5 * time.Minute
	// never is less than the time since the zero time, which is what a server reports
	// as its last contact with a leader until it has had one.
	never = 100 * 365 * 24 * time.Hour
)

// agent reads the two service endpoints of Nomad's HTTP API.
type agent struct {
	config    Config
	base      *url.URL
	transport *http.Transport
}

func newAgent(config Config) (*agent, error) {
	base, err := config.baseURL()
	if err := errors.Join(err, config.checkPair()); err != nil {
		return nil, err
	}
	a := &agent{config: config, base: base}
	a.transport = &http.Transport{
		DialTLSContext:      a.dialTLS,
		MaxConnsPerHost:     maxConnections,
		MaxIdleConnsPerHost: maxConnections,
		IdleConnTimeout:     time.Minute,
	}
	return a, nil
}

// Probe reports whether the catalog can be read, and if not, what to set.
func Probe(ctx context.Context, config Config) error {
	a, err := newAgent(config)
	if err != nil {
		return err
	}
	defer a.transport.CloseIdleConnections()
	all, _, err := a.list(ctx, "*", 0, 0)
	if err != nil || len(all) > 0 {
		return err
	}
	// Nomad leaves out of "*" what a token may not read; a named namespace it refuses.
	_, _, err = a.list(ctx, "default", 0, 0)
	return err
}

// list returns the sorted names of services by namespace, once Nomad's index of
// registrations has passed after or wait is over.
func (a *agent) list(ctx context.Context, namespace string, after uint64, wait time.Duration) (map[string][]string, uint64, error) {
	type stub struct {
		Namespace string
		Services  []struct{ ServiceName string }
	}
	stubs, index, err := get[stub](ctx, a, "services", namespace, after, wait)
	names := make(map[string][]string, len(stubs))
	for _, s := range stubs {
		for _, service := range s.Services {
			names[s.Namespace] = append(names[s.Namespace], service.ServiceName)
		}
		slices.Sort(names[s.Namespace])
	}
	return names, index, err
}

// instances returns a service's registrations, no older than index.
func (a *agent) instances(ctx context.Context, t topic, index uint64) ([]Instance, error) {
	type registration struct {
		ID, Address, JobID, AllocID, NodeID, Datacenter string
		Port                                            int
		Tags                                            []string
	}
	// Any server may answer, so give one that lags a moment to catch up.
	found, _, err := get[registration](ctx, a, "service/"+url.PathEscape(t.Service), t.Namespace, max(index, 1)-1, time.Second)
	slices.SortFunc(found, func(a, b registration) int { return strings.Compare(a.ID, b.ID) })
	instances := make([]Instance, len(found))
	for i, r := range found {
		instances[i] = Instance{Address: r.Address, Tags: r.Tags, Job: r.JobID, Alloc: r.AllocID, Node: r.NodeID, Datacenter: r.Datacenter}
		if r.Port > 0 && r.Port <= math.MaxUint16 {
			instances[i].Port = uint16(r.Port)
		}
	}
	return instances, err
}

func get[T any](ctx context.Context, a *agent, path, namespace string, after uint64, wait time.Duration) ([]T, uint64, error) {
	query := url.Values{"namespace": {namespace}, "stale": {""}}
	timeout := requestTimeout
	if after > 0 {
		query.Set("index", strconv.FormatUint(after, 10))
		query.Set("wait", wait.String())
		timeout += wait + wait/16 // Nomad adds that much jitter
	}
	target := a.base.JoinPath("v1", path)
	target.RawQuery = query.Encode()

	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, target.String(), http.NoBody)
	if err != nil {
		return nil, 0, err
	}
	if err := a.authorize(req); err != nil {
		return nil, 0, err
	}
	// Not an http.Client, which would follow a redirect with the token.
	resp, err := a.transport.RoundTrip(req)
	if err != nil {
		return nil, 0, a.unreachable(err)
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return nil, 0, a.refused(resp, namespace)
	}
	var items []T
	body, err := io.ReadAll(resp.Body)
	if err == nil {
		err = json.Unmarshal(body, &items)
	}
	if err != nil {
		return nil, 0, a.unreachable(err)
	}
	// Such a server has not replayed its log, and would say that services are gone.
	if silence, _ := strconv.ParseInt(resp.Header.Get("X-Nomad-LastContact"), 10, 64); silence > never.Milliseconds() {
		return nil, 0, fmt.Errorf("ask Nomad at %s: the server has had no leader since it started; check that the servers can elect one", a.base)
	}
	index, _ := strconv.ParseUint(resp.Header.Get("X-Nomad-Index"), 10, 64) // 0 means that it cannot block
	return items, index, nil
}

func (a *agent) authorize(req *http.Request) error {
	token, err := a.config.token()
	if token != "" {
		req.Header.Set("X-Nomad-Token", token)
	}
	return err
}

func (a *agent) dialTLS(ctx context.Context, network, address string) (net.Conn, error) {
	config, err := a.config.tlsConfig()
	if err != nil {
		return nil, err
	}
	dialer := tls.Dialer{NetDialer: &net.Dialer{Timeout: requestTimeout}, Config: config}
	return dialer.DialContext(ctx, network, address)
}

func (a *agent) unreachable(err error) error {
	remedy := "set dns.nomad_addr to the agent's HTTP address"
	var op *net.OpError
	switch {
	case errors.As(err, new(x509.UnknownAuthorityError)):
		remedy = "set dns.ca_file to the CA of the agent's certificate"
	case errors.As(err, new(x509.HostnameError)):
		remedy = "set dns.nomad_addr to a name in the agent's certificate"
	case errors.As(err, new(tls.RecordHeaderError)):
		remedy = "use http:// in dns.nomad_addr"
	case a.base.Scheme == "https" && (!errors.As(err, &op) || op.Op != "dial"):
		// TLS 1.3 rejects a client after the handshake, which can look like any broken connection.
		remedy = "if the agent has verify_https_client, set dns.cert_file and dns.key_file"
	}
	return fmt.Errorf("ask Nomad at %s: %w; %s", a.base, err, remedy)
}

func (a *agent) refused(resp *http.Response, namespace string) error {
	denied := resp.StatusCode == http.StatusForbidden || resp.StatusCode == http.StatusUnauthorized
	switch {
	case denied && a.config.TokenFile == "":
		return fmt.Errorf("list services: %s; set dns.token_file to a file that holds a token with read-job in namespace %q", resp.Status, namespace)
	case denied:
		return fmt.Errorf("list services: %s; the token in dns.token_file %q must be valid and have read-job in namespace %q", resp.Status, a.config.TokenFile, namespace)
	case resp.StatusCode == http.StatusBadRequest && a.base.Scheme == "http":
		return fmt.Errorf("ask Nomad at %s: %s; if the agent has TLS, use https:// in dns.nomad_addr and set dns.ca_file", a.base, resp.Status)
	}
	reason, _ := io.ReadAll(io.LimitReader(resp.Body, 200)) // the status is enough without it
	text := strings.TrimSpace(string(reason))
	if token := resp.Request.Header.Get("X-Nomad-Token"); token != "" {
		text = strings.ReplaceAll(text, token, "<token>")
	}
	return fmt.Errorf("ask Nomad at %s: %s: %q; check dns.nomad_addr and that the agent reaches its servers", a.base, resp.Status, text)
}
