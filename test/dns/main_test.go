//go:build e2e

package dns

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"

	"podns/test/cluster"
	"podns/test/testenv"
)

func TestMain(m *testing.M) {
	if filepath.Base(os.Args[0]) == goLookup {
		os.Exit(lookUp(os.Args[1]))
	}
	os.Exit(cluster.Main(m))
}

// goLookup is the name under which the test binary is a client of Go's resolver.
const goLookup = "go-lookup"

// lookUp prints the addresses of a name, or the ports if it is that of SRV records.
func lookUp(name string) int {
	var (
		found []string
		err   error
	)
	net.DefaultResolver.PreferGo = true
	if strings.HasPrefix(name, "_") {
		var records []*net.SRV
		_, records, err = net.LookupSRV("", "", name)
		for _, record := range records {
			found = append(found, fmt.Sprint(record.Port))
		}
	} else {
		found, err = net.LookupHost(name)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	fmt.Println(strings.Join(found, "\n"))
	return 0
}

// builtinLogs spares each task a logmon process.
const builtinLogs = "logs { builtin = true }\n"

// client is a pod that waits for commands in its task "main".
func client(meta map[string]string) cluster.Group {
	return cluster.Group{Mode: "cni/podns", Meta: meta, Tasks: []cluster.Task{{Name: "main", Script: "exec sleep 1000"}}}
}

// web is a service on a dynamic port. Its page is the allocation's id.
func web(name string, tags ...string) cluster.Group {
	list, _ := json.Marshal(append([]string{}, tags...))
	return cluster.Group{
		HCL: fmt.Sprintf(`
			network {
				mode = "cni/podns"
				port "http" { to = 80 }
			}
			service {
				name     = %q
				provider = "nomad"
				port     = "http"
				tags     = %s
			}`, name, list),
		Tasks: []cluster.Task{{
			Name:   "main",
			Script: "cd /local; printf $NOMAD_ALLOC_ID >index.html; echo 'visits 1' >metrics; exec busybox httpd -f",
		}},
	}
}

// submit places a group in a Nomad namespace.
func submit(t *testing.T, node *cluster.Node, namespace string, group cluster.Group) *cluster.Alloc {
	t.Helper()
	job := node.Parse(t, group.Job())
	job.Namespace = &namespace
	return node.Cluster.Submit(t, job).Allocs(t, 1)[0]
}

// run is submit, and waits for the tasks.
func run(t *testing.T, node *cluster.Node, namespace string, group cluster.Group) *cluster.Alloc {
	t.Helper()
	return submit(t, node, namespace, group).WaitRunning(t)
}

// waitOutput waits until a script in the task "main" prints what is wanted.
func waitOutput(t *testing.T, alloc *cluster.Alloc, script, want string) {
	t.Helper()
	testenv.Eventually(t, func() error {
		result := alloc.Exec(t, "main", "/bin/sh", "-c", script)
		if got := strings.TrimSpace(result.Stdout); got != want {
			return fmt.Errorf("%s: got %q, want %q\n%s", script, got, want, result.Stderr)
		}
		return nil
	})
}

func wantOutput(t *testing.T, alloc *cluster.Alloc, script, want string) {
	t.Helper()
	if got := alloc.Sh(t, "main", script); got != want {
		t.Errorf("%s: got %q, want %q", script, got, want)
	}
}

// address is a script that prints the IPv4 addresses that the C library finds for a name.
func address(name string) string {
	return "getent ahostsv4 " + name + " | cut -d ' ' -f 1 | sort -u"
}

// status is a script that prints the response code of a query.
func status(query string) string {
	return "dig " + query + ` | sed -n 's/.*status: \([A-Z]*\).*/\1/p'`
}

// catalogEvents returns what the task "main" was told about an unreadable catalog.
func catalogEvents(t *testing.T, alloc *cluster.Alloc) (messages []string) {
	t.Helper()
	for _, event := range alloc.Info(t).TaskStates["main"].Events {
		if event.Type == api.TaskDriverMessage && strings.Contains(event.DisplayMessage, "catalog") {
			messages = append(messages, event.DisplayMessage)
		}
	}
	return messages
}
