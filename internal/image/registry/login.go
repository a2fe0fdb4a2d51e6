package registry

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
)

// Login is what a registry is shown. The zero Login is anonymous.
type Login = authn.AuthConfig

// dockerConfig is the part of docker's config.json that concerns logins.
type dockerConfig struct {
	Auths       map[string]Login  `json:"auths"`
	CredHelpers map[string]string `json:"credHelpers"`
	CredsStore  string            `json:"credsStore"`
}

// Login finds the node's login for a registry: in AuthFile, else from AuthHelper.
func (c Config) Login(ctx context.Context, host string) (Login, error) {
	if c.AuthFile != "" {
		if login, err := loginFromFile(ctx, c.AuthFile, host); err != nil || !anonymous(login) {
			return login, err
		}
	}
	if c.AuthHelper != "" {
		return loginFromHelper(ctx, c.AuthHelper, host)
	}
	return Login{}, nil
}

func anonymous(l Login) bool {
	return l.Username+l.Password+l.IdentityToken+l.RegistryToken == ""
}

func loginFromFile(ctx context.Context, path, host string) (Login, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return Login{}, fmt.Errorf("read auth_config: %w", err)
	}
	var config dockerConfig
	if json.Unmarshal(data, &config) != nil {
		// The decoder's error can quote the file.
		return Login{}, fmt.Errorf("read auth_config %q: not a valid docker config file", path)
	}
	if helper := cmp.Or(forHost(config.CredHelpers, host), config.CredsStore); helper != "" {
		if login, err := loginFromHelper(ctx, helper, host); err != nil || !anonymous(login) {
			return login, err
		}
	}
	return forHost(config.Auths, host), nil
}

// forHost looks a registry up in a table whose keys may be URLs.
func forHost[T any](table map[string]T, host string) T {
	value, ok := table[host]
	if ok {
		return value
	}
	for _, key := range slices.Sorted(maps.Keys(table)) {
		if canonicalHost(key) == host {
			return table[key]
		}
	}
	return value
}

// loginFromHelper runs the helper itself, as docker's client for them cannot be cancelled.
func loginFromHelper(ctx context.Context, helper, host string) (Login, error) {
	if host == dockerHub {
		host = authn.DefaultAuthKey
	}
	program := "docker-credential-" + helper
	cmd := exec.CommandContext(ctx, program, "get")
	cmd.Stdin = strings.NewReader(host)
	cmd.WaitDelay = time.Second
	out, err := cmd.Output()
	if err != nil {
		if bytes.Contains(out, []byte("credentials not found")) {
			return Login{}, nil
		}
		// Jobs see this error, and nothing says what a helper prints is fit for them.
		return Login{}, fmt.Errorf(`run "echo %s | %s get": %w`, host, program, cmp.Or(ctx.Err(), err))
	}
	var answer struct{ Username, Secret string }
	if json.Unmarshal(out, &answer) != nil {
		return Login{}, fmt.Errorf("run %s: its answer is not JSON", program)
	}
	if answer.Username == "<token>" {
		return Login{IdentityToken: answer.Secret}, nil
	}
	return Login{Username: answer.Username, Password: answer.Secret}, nil
}
