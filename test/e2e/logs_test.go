//go:build e2e

package e2e

import (
	"bufio"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"podns/test/cluster"
	"podns/test/testenv"
)

const builtinLogs = "logs {\nbuiltin = true\nmax_file_size = 1\nmax_files = 100\n}"

// counter prints numbered lines of 1 KiB up to each number that appears as a file,
// and goes on from where its last instance stopped.
const counter = `cd /local; pad=$(printf %01000d 0)
while sleep 0.02; do
	for n in $(ls | grep '^[0-9]'); do
		from=$(cat last 2>/dev/null || echo 0); echo $n >last; rm $n
		seq -f "%.0f $pad" $((from + 1)) $n
	done
done`

// count has the counter print more, and checks that its log is whole up to there.
// It needs no agent.
func count(t *testing.T, alloc *cluster.Alloc, upTo int) {
	t.Helper()
	testenv.Must(t, os.WriteFile(alloc.Path("count/local/"+strconv.Itoa(upTo)), nil, 0o644))
	testenv.Eventually(t, func() error {
		lines := strings.Split(strings.TrimSuffix(alloc.Stdout("count"), "\n"), "\n")
		for i, line := range lines {
			if number, pad, _ := strings.Cut(line, " "); number != strconv.Itoa(i+1) || len(pad) != 1000 {
				return fmt.Errorf("line %d is %.20q, of %d bytes", i+1, line, len(line))
			}
		}
		if len(lines) != upTo {
			return fmt.Errorf("the log has %d lines, want %d", len(lines), upTo)
		}
		return nil
	})
}

func logmons(t *testing.T, node *cluster.Node) (n int) {
	for _, command := range node.Processes(t) {
		if strings.HasSuffix(strings.TrimSpace(command), " logmon") {
			n++
		}
	}
	return n
}

func TestBuiltinLogsLoseNoLineAndCanBeFollowed(t *testing.T) {
	t.Parallel()
	node := cluster.NewNode(t, cluster.NodeConfig{Plugin: builtinLogs})
	alloc := node.Run(t, cluster.Group{Tasks: []cluster.Task{{Name: "count", Script: counter}}}.Job()).WaitRunning(t)
	if n := logmons(t, node); n != 0 {
		t.Errorf("%d logmons run", n)
	}
	count(t, alloc, 300)

	follow := node.Cluster.Command("alloc", "logs", "-f", "-stdout", alloc.ID, "count")
	stdout, err := follow.StdoutPipe()
	testenv.Must(t, err)
	testenv.Must(t, follow.Start())
	defer func() { _, _ = follow.Process.Kill(), follow.Wait() }()
	count(t, alloc, 2400)
	for lines, want := bufio.NewScanner(stdout), 1; want <= 2400; want++ {
		if !lines.Scan() || !strings.HasPrefix(lines.Text(), strconv.Itoa(want)+" ") {
			t.Fatalf("nomad alloc logs gave %.20q as line %d", lines.Text(), want)
		}
	}

	node.Cluster.Nomad(t, "alloc", "restart", alloc.ID)
	alloc.WaitRestarted(t, "count", 1)
	count(t, alloc, 3000)
	node.StopAgent()
	count(t, alloc, 4200)
	node.StartAgent(t)
	count(t, alloc, 4500)
	if files, _ := filepath.Glob(alloc.Path("alloc/logs/count.stdout.*")); len(files) != 5 {
		t.Errorf("4.3 MiB of output are in %q", files)
	}
}

func TestSwitchingBuiltinLogsUnderARunningTask(t *testing.T) {
	t.Parallel()
	node := cluster.NewNode(t, cluster.NodeConfig{})
	alloc := node.Run(t, cluster.Group{Tasks: []cluster.Task{{Name: "count", Script: counter}}}.Job()).WaitRunning(t)
	if n := logmons(t, node); n != 1 {
		t.Fatalf("%d logmons run", n)
	}
	lines := 300
	count(t, alloc, lines)
	for restarts, plugin := range []string{builtinLogs, ""} {
		node.StopAgent()
		node.ConfigurePlugin(t, plugin)
		node.StartAgent(t)
		if plugin == "" {
			// The new logmon has picked its file by now, so rotating past that would show.
			testenv.Eventually(t, func() error {
				_, err := os.Stat(alloc.Path("alloc/logs/.count.stderr.fifo"))
				return err
			})
			lines++
			count(t, alloc, lines)
		}
		lines += 1200
		count(t, alloc, lines)

		testenv.Eventually(t, func() error { return node.Cluster.Command("alloc", "restart", alloc.ID).Run() })
		alloc.WaitRestarted(t, "count", uint64(restarts+1))
		lines += 1200
		count(t, alloc, lines)
	}
}
