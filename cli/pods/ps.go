package pods

import (
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"podns/cli/command"
	"podns/sandbox/inspect"
)

// PS is "podns ps".
func PS() *cobra.Command {
	var (
		node  command.Node
		out   command.Output
		quiet bool
	)
	cmd := &cobra.Command{
		Use:     "ps",
		Short:   "List the node's pods",
		Example: "  podns ps\n  podns ps --json | jq -r '.[] | select(.job == \"web\") | .id'",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			plugin, err := node.Open(cmd)
			if err != nil {
				return err
			}
			infos, err := inspect.Pods(command.Dirs(plugin))
			if err != nil {
				return err
			}
			all := []pod{}
			for _, info := range infos {
				all = append(all, describe(info))
			}
			return command.Print(out, all, func() {
				if !quiet {
					printPods(all)
					return
				}
				for _, p := range all {
					fmt.Println(p.ID)
				}
			})
		},
	}
	node.Register(cmd)
	out.Register(cmd)
	cmd.Flags().BoolVarP(&quiet, "quiet", "q", false, "print only allocation ids")
	return cmd
}

func printPods(all []pod) {
	rows := [][]string{{"ALLOC", "JOB", "GROUP", "TASKS", "ADDRESSES", "PORTS", "SHARES", "CREATED"}}
	for _, p := range all {
		var tasks, addresses []string
		for _, t := range p.Tasks {
			if t.State != running {
				t.Name += "(" + t.State + ")"
			}
			tasks = append(tasks, t.Name)
		}
		for _, link := range p.Interfaces {
			for _, prefix := range link.Addrs {
				addresses = append(addresses, prefix.Addr().String())
			}
		}
		if p.Network == "host" {
			addresses = []string{"host"}
		}
		rows = append(rows, []string{
			shortID(p.ID), p.jobText(), p.Group, strings.Join(tasks, ","), strings.Join(addresses, ","),
			p.portsText(), strings.Join(p.Shares, ","), command.Ago(p.Created),
		})
	}
	command.Table(rows)
	for _, p := range all {
		if p.Problem != "" {
			fmt.Fprintf(os.Stderr, "podns: %s: %s\n", shortID(p.ID), command.Line(p.Problem))
		}
	}
}
