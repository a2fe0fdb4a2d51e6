package discovery_test

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"podns/driver/config"
	"podns/shim/api"
	"podns/test/testenv"
)

func TestTheManualsNginxFragmentReachesAnotherNamespace(t *testing.T) {
	agent, socket := newNode(t)
	manual, err := os.ReadFile("../../docs/dns.md")
	testenv.Must(t, err)
	fragment := regexp.MustCompile("```nginx\n(.*podns_upstreams = \"(.*)\"\n)```").FindStringSubmatch(string(manual))
	if fragment == nil {
		t.Fatal("the manual has no nginx fragment")
	}
	upstreams, err := config.ParseUpstreams(fragment[2])
	testenv.Must(t, err)
	p := startPod(t, socket, api.Discovery{Lookups: []string{"billing"}, Upstreams: upstreams})

	conf := tempFile(t, "nginx.conf", `daemon off; master_process off; pid nginx.pid; events {}
		http {
			access_log off;
			client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
			server { listen 80; `+fragment[1]+`}
		}`)
	daemon(t, "nsenter", "--net="+p.config.NetNS, "nginx", "-e", "stderr", "-p", filepath.Dir(conf), "-c", conf)
	client := http.Client{Transport: &http.Transport{Dial: p.dial}}
	for _, name := range []string{"first", "moved"} {
		listener := listen(t, p.config.NetNS, "127.0.0.9:0")
		go func() {
			_ = http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				w.Header().Set("Served", name+r.URL.Path)
			}))
		}()
		agent.set("billing", "api", listener.Addr().String())
		testenv.Eventually(t, func() error {
			resp, err := client.Get("http://127.0.0.1/billing/invoices")
			if err != nil {
				return err
			}
			defer resp.Body.Close()
			if got := resp.Header.Get("Served"); got != name+"/invoices" {
				return fmt.Errorf("%s, served by %q", resp.Status, got)
			}
			return nil
		})
	}
}
