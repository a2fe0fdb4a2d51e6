package cluster

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// A Group writes the job that most tests need: one group of shell scripts.
type Group struct {
	Mode  string // of the network block; empty for no block
	Meta  map[string]string
	HCL   string // more of the group's body
	Tasks []Task
}

// A Task is part of a [Group].
type Task struct {
	Name   string
	Driver string // podns, if empty
	User   string
	Script string // run by /bin/sh; Nomad expands ${...} in it first. If empty, Config says what to run
	Config string // more of the config block's body
	HCL    string // more of the task's body
}

// Job returns the text of a job that has only this group, named "app".
func (g Group) Job() string {
	var b strings.Builder
	b.WriteString("job \"test\" {\ngroup \"app\" {\n")
	if g.Mode != "" {
		fmt.Fprintf(&b, "network { mode = %q }\n", g.Mode)
	}
	if len(g.Meta) > 0 {
		b.WriteString("meta {\n")
		for _, key := range slices.Sorted(maps.Keys(g.Meta)) {
			fmt.Fprintf(&b, "%s = %s\n", key, Quote(g.Meta[key]))
		}
		b.WriteString("}\n")
	}
	fmt.Fprintln(&b, g.HCL)
	for _, task := range g.Tasks {
		fmt.Fprintf(&b, "task %s {\ndriver = %q\n", Quote(task.Name), cmp.Or(task.Driver, "podns"))
		if task.User != "" {
			fmt.Fprintf(&b, "user = %q\n", task.User)
		}
		b.WriteString("config {\n")
		if task.Script != "" {
			fmt.Fprintf(&b, "command = \"/bin/sh\"\nargs = [\"-c\", %s]\n", Quote(task.Script))
		}
		fmt.Fprintf(&b, "%s\n}\n%s\n}\n", task.Config, task.HCL)
	}
	b.WriteString("}\n}\n")
	return b.String()
}

// Quote returns text as an HCL string.
func Quote(text string) string {
	return strings.NewReplacer("${", "$${", "%{", "%%{").Replace(strconv.Quote(text))
}
