package registry

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
)

// session shows a login to a registry, in the way that the registry asks for.
type session struct {
	server name.Registry
	auth   authn.Authenticator
	scope  string
	wire   http.RoundTripper

	client atomic.Pointer[http.Client]
}

// open asks the registry's /v2/ how to log in, and does so.
func (s *session) open(ctx context.Context, wire http.RoundTripper) error {
	authorized, err := transport.NewWithContext(ctx, s.server, s.auth, wire, []string{s.scope})
	if err == nil {
		s.client.Store(&http.Client{Transport: authorized})
	}
	return err
}

// do sends a request that has no body. Some registries leave /v2/ open, and ask for a
// token only at a manifest or a blob. The session is then opened anew.
func (s *session) do(req *http.Request) (*http.Response, error) {
	ctx := req.Context()
	resp, err := s.client.Load().Do(req.Clone(ctx)) // the library writes into a request
	if err != nil || !asksForFirstToken(req, resp) {
		return resp, err
	}
	_ = resp.Body.Close()
	if err := s.open(ctx, lateChallenge{s.wire, resp}); err != nil {
		return nil, err
	}
	return s.client.Load().Do(req)
}

// asksForFirstToken heeds no host that the request was redirected to: its challenge
// would choose where the login is sent.
func asksForFirstToken(req *http.Request, resp *http.Response) bool {
	bearer := func(header string) bool { return strings.Contains(strings.ToLower(header), "bearer ") }
	return resp.StatusCode == http.StatusUnauthorized && resp.Request.URL.Host == req.URL.Host &&
		!bearer(resp.Request.Header.Get("Authorization")) && slices.ContainsFunc(resp.Header.Values("WWW-Authenticate"), bearer)
}

// lateChallenge gives a refusal as the answer of /v2/, the only place where the library
// looks for one. So the library parses it, and checks its token server, as any other.
type lateChallenge struct {
	wire    http.RoundTripper
	refusal *http.Response
}

func (c lateChallenge) RoundTrip(req *http.Request) (*http.Response, error) {
	switch asked := c.refusal.Request.URL; {
	case req.URL.Host != asked.Host || req.URL.RequestURI() != "/v2/":
		return c.wire.RoundTrip(req)
	case req.URL.Scheme != asked.Scheme:
		return nil, errors.ErrUnsupported // and the library tries the other
	}
	return &http.Response{StatusCode: http.StatusUnauthorized, Header: c.refusal.Header, Body: http.NoBody, Request: req}, nil
}
