// Package command holds what the commands have in common: finding the node's
// settings, writing for people or for programs, and exit codes.
package command

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"podns/cluster/agent"
	"podns/driver/config"
	"podns/driver/schema"
	"podns/sandbox/store"
)

// The exit codes, beside 0.
const (
	Failed   = 1 // the command could not do its work
	Usage    = 2
	Problems = 3 // it did, and found some
)

// Exit is an error with its own exit code. Without Err, nothing more is printed.
type Exit struct {
	Code int
	Err  error
}

func (e *Exit) Error() string { return fmt.Sprintf("exit code %d: %v", e.Code, e.Err) }

// NeedRoot is for commands that read or change what only root may.
func NeedRoot(cmd *cobra.Command) error {
	if os.Geteuid() != 0 {
		return fmt.Errorf("%q needs root: run it with sudo", cmd.CommandPath())
	}
	return nil
}

// Node is the flags that say which agent, and which podns, a command is about.
type Node struct {
	Sources []string
	DataDir string
}

// RegisterConfig adds --config to a command.
func (n *Node) RegisterConfig(cmd *cobra.Command) {
	cmd.Flags().StringArrayVar(&n.Sources, "config", nil,
		"the Nomad agent's configuration, a file or directory at `PATH`; repeatable (default: the running client's, else "+agent.DefaultConfigDir+")")
}

// Register adds --config and --data-dir to a command.
func (n *Node) Register(cmd *cobra.Command) {
	n.RegisterConfig(cmd)
	cmd.Flags().StringVar(&n.DataDir, "data-dir", "", "podns's data `DIR` (default: the plugin block's, else "+config.DefaultDataDir+")")
}

// Plugin returns an agent's plugin block as the driver would take it. A nil agent,
// or one without the block, has the defaults.
func (n *Node) Plugin(a *agent.Agent) (*config.Node, error) {
	block := config.DefaultPlugin()
	var decodeErr error
	if a != nil {
		decodeErr = schema.Decode(a.PluginConfig, &block)
	}
	if n.DataDir != "" {
		var err error
		if block.DataDir, err = filepath.Abs(n.DataDir); err != nil {
			return nil, err
		}
	}
	plugin, err := block.Resolve()
	if err := errors.Join(decodeErr, err); err != nil {
		if a == nil || a.PluginFile == "" {
			return nil, err
		}
		return nil, fmt.Errorf("correct the plugin block in %s:\n%w", a.PluginFile, err)
	}
	return plugin, nil
}

// Open returns the settings for a command that works on the node's pods or images.
// With --data-dir, it does so even if the agent's configuration is of no use.
func (n *Node) Open(cmd *cobra.Command) (*config.Node, error) {
	if err := NeedRoot(cmd); err != nil {
		return nil, err
	}
	var plugin *config.Node
	a, err := agent.Find(n.Sources)
	if err == nil || errors.Is(err, agent.ErrNotFound) {
		plugin, err = n.Plugin(a)
	}
	switch {
	case err == nil:
		return plugin, nil
	case n.DataDir == "":
		return nil, fmt.Errorf("%w\nTo go on with the default settings, pass --data-dir", err)
	}
	fmt.Fprintln(os.Stderr, "podns: using the default settings:", Lines(err.Error(), "  "))
	return n.Plugin(nil)
}

// Dirs names the node's directories as the driver does, without symbolic links.
func Dirs(plugin *config.Node) store.Dirs {
	resolve := func(dir string) string {
		resolved, _ := filepath.EvalSymlinks(dir) // one that is missing holds nothing
		return cmp.Or(resolved, dir)
	}
	return store.Dirs{Data: resolve(plugin.DataDir), Run: resolve(store.DefaultRunDir)}
}
