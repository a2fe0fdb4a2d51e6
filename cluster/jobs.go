package cluster

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"time"

	nomad "github.com/hashicorp/nomad/api"
)

const (
	jobTimeout = 30 * time.Second
	maxJobSize = 64 << 20
)

// ReadJob returns the fields that J has of a registered job.
func ReadJob[J any](ctx context.Context, e Endpoint, namespace, id string) (job *J, err error) {
	err = e.ask(ctx, func(ctx context.Context, api *nomad.Client) error {
		options := &nomad.QueryOptions{Namespace: namespace}
		_, err := api.Raw().Query("/v1/job/"+url.PathEscape(id), &job, options.WithContext(ctx))
		return err
	})
	return job, err
}

// ParseJob has the agent parse HCL with a file of variables, and returns the fields that J has.
// The job is not canonicalized, which would hide whether it names its namespace.
func ParseJob[J any](ctx context.Context, e Endpoint, namespace, hcl, variables string) (job *J, err error) {
	err = e.ask(ctx, func(ctx context.Context, api *nomad.Client) error {
		// The library's ParseHCLOpts takes neither a context nor a namespace.
		options := &nomad.WriteOptions{Namespace: namespace}
		_, err := api.Raw().Write("/v1/jobs/parse", nomad.JobsParseRequest{JobHCL: hcl, Variables: variables}, &job, options.WithContext(ctx))
		return err
	})
	return job, err
}

// ask makes one call to the Nomad agent at e. If the agent declines, the error is a [*Refusal].
func (e Endpoint) ask(ctx context.Context, call func(context.Context, *nomad.Client) error) error {
	dialer, base, err := e.Transport()
	if err != nil {
		return err
	}
	headers := http.Header{}
	if e.Token != "" {
		// Unlike X-Nomad-Token, this header does not follow a redirect to another host.
		headers.Set("Authorization", "Bearer "+e.Token)
		base.User = nil // a login would take the same header
	}
	api, err := newAPI(base, headers, &http.Client{Transport: &transport{Transport: dialer, base: base, maxAnswer: maxJobSize}})
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, jobTimeout)
	defer cancel()

	err = call(ctx, api)
	if refusal, ok := errors.AsType[nomad.UnexpectedResponseError](err); ok {
		return &Refusal{Status: refusal.StatusCode(), Message: refusal.Body()}
	} else if err != nil && !errors.As(err, new(*url.Error)) {
		return fmt.Errorf("decode the answer of %s: %w", e.Address, err)
	}
	return err
}
