// Package apiclient calls the JSON APIs of Nomad and Consul. Their own client
// modules are not used, since all that is linked is initialised at every task's start.
package apiclient

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"time"
)

// Endpoint is an agent, and how to prove oneself to it.
type Endpoint struct {
	Address string // an http, https or unix URL
	Token   string

	CAFile, CertFile, KeyFile string
	ServerName                string
	SkipVerify                bool
}

// Refusal is an answer other than 200.
type Refusal struct {
	Status  int
	Message string
}

func (r *Refusal) Error() string { return cmp.Or(r.Message, http.StatusText(r.Status)) }

// Get reads a path, which may end in a query.
func Get[T any](ctx context.Context, e Endpoint, path string) (T, error) {
	return call[T](ctx, e, http.MethodGet, path, nil)
}

// Post sends a request to a path.
func Post[T, R any](ctx context.Context, e Endpoint, path string, request R) (answer T, err error) {
	body, err := json.Marshal(request)
	if err != nil {
		return answer, err
	}
	return call[T](ctx, e, http.MethodPost, path, body)
}

func call[T any](ctx context.Context, e Endpoint, method, path string, body []byte) (answer T, err error) {
	const patience, maxAnswer, maxMessage = 30 * time.Second, 64 << 20, 8 << 10
	client, base, err := e.client()
	if err != nil {
		return answer, err
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, method, base+path, bytes.NewReader(body))
	if err != nil {
		return answer, err
	}
	if e.Token != "" {
		request.Header.Set("Authorization", "Bearer "+e.Token)
	}
	response, err := client.Do(request)
	if err != nil {
		return answer, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		message, _ := io.ReadAll(io.LimitReader(response.Body, maxMessage))
		return answer, &Refusal{Status: response.StatusCode, Message: strings.TrimSpace(string(message))}
	}
	if err := json.NewDecoder(io.LimitReader(response.Body, maxAnswer)).Decode(&answer); err != nil {
		return answer, fmt.Errorf("decode the answer of %s: %w", e.Address, err)
	}
	return answer, nil
}

func (e Endpoint) client() (_ *http.Client, base string, err error) {
	transport := &http.Transport{DisableKeepAlives: true}
	base = strings.TrimSuffix(e.Address, "/")
	if socket, ok := strings.CutPrefix(e.Address, "unix://"); ok {
		base = "http://localhost"
		transport.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", socket)
		}
	} else if strings.HasPrefix(base, "https://") {
		transport.TLSClientConfig, err = e.tlsConfig()
	}
	return &http.Client{Transport: transport}, base, err
}

func (e Endpoint) tlsConfig() (*tls.Config, error) {
	config := &tls.Config{ServerName: e.ServerName, InsecureSkipVerify: e.SkipVerify}
	if e.CAFile != "" {
		pem, err := os.ReadFile(e.CAFile)
		if err != nil {
			return nil, fmt.Errorf("read CA: %w", err)
		}
		if config.RootCAs = x509.NewCertPool(); !config.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("read CA %q: it holds no PEM certificate", e.CAFile)
		}
	}
	if e.CertFile != "" {
		pair, err := tls.LoadX509KeyPair(e.CertFile, e.KeyFile)
		if err != nil {
			return nil, fmt.Errorf("load client certificate: %w", err)
		}
		config.Certificates = []tls.Certificate{pair}
	}
	return config, nil
}
