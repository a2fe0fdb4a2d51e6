package cluster

import (
	"encoding/json"
	"encoding/pem"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"
)

func echoToken(w http.ResponseWriter, r *http.Request) {
	_ = json.NewEncoder(w).Encode(r.Header.Get("Authorization"))
}

// readText asks for a job of an agent that answers with a string.
func readText(t *testing.T, e Endpoint) (string, error) {
	text, err := ReadJob[string](t.Context(), e, "default", "web")
	if err != nil {
		return "", err
	}
	return *text, nil
}

func TestTLSIsVerified(t *testing.T) {
	server := httptest.NewTLSServer(http.HandlerFunc(echoToken))
	defer server.Close()
	endpoint := Endpoint{Address: server.URL, Token: "secret"}
	if _, err := readText(t, endpoint); err == nil {
		t.Error("a certificate of an unknown CA was accepted")
	}

	endpoint.CAFile = filepath.Join(t.TempDir(), "ca.pem")
	if err := os.WriteFile(endpoint.CAFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}), 0o600); err != nil {
		t.Fatal(err)
	}
	if got, err := readText(t, endpoint); got != "Bearer secret" {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestUnixSocket(t *testing.T) {
	path := filepath.Join(t.TempDir(), "api.sock")
	listener, err := net.Listen("unix", path)
	if err != nil {
		t.Fatal(err)
	}
	server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: http.HandlerFunc(echoToken)}}
	server.Start()
	defer server.Close()
	if got, err := readText(t, Endpoint{Address: "unix://" + path, Token: "secret"}); got != "Bearer secret" {
		t.Errorf("got %q, %v", got, err)
	}
}
