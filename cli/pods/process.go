package pods

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
)

type process struct {
	Pid      int      `json:"pid"`
	Parent   int      `json:"parent"`
	InnerPid int      `json:"inner_pid"` // as the task sees it
	UID      int      `json:"uid"`
	Command  []string `json:"command"`

	depth int
}

// processTree lists processes with each one's children after it. Those that end meanwhile are left out.
func processTree(pids []int) (tree []process) {
	found := map[int]process{}
	for _, pid := range pids {
		if p, err := readProcess(pid); err == nil {
			found[pid] = p
		}
	}
	const outside = 0
	children := map[int][]process{}
	for _, p := range found {
		parent := p.Parent
		if _, inside := found[parent]; !inside {
			parent = outside
		}
		children[parent] = append(children[parent], p)
	}
	var walk func(parent, depth int)
	walk = func(parent, depth int) {
		slices.SortFunc(children[parent], func(a, b process) int { return a.Pid - b.Pid })
		for _, p := range children[parent] {
			p.depth = depth
			tree = append(tree, p)
			walk(p.Pid, depth+1)
		}
	}
	walk(outside, 0)
	return tree
}

func readProcess(pid int) (process, error) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	if err != nil {
		return process{}, err
	}
	p := process{Pid: pid}
	for line := range strings.Lines(string(status)) {
		key, value, _ := strings.Cut(line, ":")
		switch fields := strings.Fields(value); {
		case len(fields) == 0:
		case key == "Name":
			p.Command = []string{"[" + strings.TrimSpace(value) + "]"}
		case key == "PPid":
			p.Parent, _ = strconv.Atoi(fields[0])
		case key == "Uid":
			p.UID, _ = strconv.Atoi(fields[0])
		case key == "NSpid":
			p.InnerPid, _ = strconv.Atoi(fields[len(fields)-1])
		}
	}
	if cmdline, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid)); len(cmdline) > 0 {
		p.Command = strings.Split(strings.TrimRight(string(cmdline), "\x00"), "\x00")
	}
	return p, nil
}

// branch draws the start of a process's command at its place in the tree.
func (p process) branch() string {
	text := fmt.Sprintf("%.120s", strings.Join(p.Command, " "))
	if p.depth == 0 {
		return text
	}
	return strings.Repeat("   ", p.depth-1) + "└─ " + text
}
