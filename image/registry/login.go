package registry

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os/exec"
	"strings"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
)

// Login is what a registry is shown. The zero Login is anonymous.
type Login = authn.AuthConfig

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
