// Package images has the commands of the image store: images, pull, load, unload and prune.
package images

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/docker/go-units"
	"github.com/spf13/cobra"

	"podns/cli/command"
	"podns/driver/config"
	"podns/image"
	"podns/internal/rmtree"
	"podns/sandbox/debug"
)

// Open returns the node's store, which any number of processes may use at once.
func Open(plugin *config.Node) (*image.Store, error) {
	return image.Open(config.ImageDir(command.Dirs(plugin).Data), plugin.Images)
}

// storeCommand completes a command whose work is on the store.
func storeCommand(cmd *cobra.Command, run func(command.Output, *config.Node, *image.Store, []string) error) *cobra.Command {
	var (
		node command.Node
		out  command.Output
	)
	node.Register(cmd)
	out.Register(cmd)
	cmd.ValidArgsFunction = cobra.NoFileCompletions
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		plugin, err := node.Open(cmd)
		if err != nil {
			return err
		}
		store, err := Open(plugin)
		if err != nil {
			return err
		}
		return run(out, plugin, store, args)
	}
	return cmd
}

// List is "podns images".
func List() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "images",
		Short:   "List the stored images",
		Example: "  podns images\n  podns images --json | jq -r '.[].refs[]'",
		Args:    cobra.NoArgs,
	}
	return storeCommand(cmd, func(out command.Output, _ *config.Node, store *image.Store, _ []string) error {
		all, err := store.List()
		if err != nil {
			return err
		}
		return command.Print(out, withLists(all), func() {
			rows := [][]string{{"IMAGE", "ID", "SIZE", "USED"}}
			for _, info := range all {
				used := command.Ago(info.LastUsed)
				if len(info.Holders) > 0 {
					used = "by " + command.Count(len(info.Holders), "task")
				}
				rows = append(rows, []string{name(info), shortID(info.ID), units.BytesSize(float64(info.Size)), used})
			}
			command.Table(rows)
		})
	})
}

// Pull is "podns pull".
func Pull() *cobra.Command {
	type pulled struct {
		Ref string `json:"ref"`
		ID  string `json:"id"`
	}
	cmd := &cobra.Command{
		Use:   "pull IMAGE...",
		Short: "Fetch images before a task needs them",
		Long: `Fetch images with the node's logins and mirrors, and check that stored ones are
current. An image that no task uses is removed after the plugin's images.gc_delay.`,
		Example: "  podns pull nginx:1.29 redis:8",
		Args:    cobra.MinimumNArgs(1),
	}
	return storeCommand(cmd, func(out command.Output, _ *config.Node, store *image.Store, refs []string) (errs error) {
		done := []pulled{}
		for _, ref := range refs {
			im, err := Acquire(cmd.Context(), store, "", image.Request{Ref: ref, ForcePull: true})
			if err != nil {
				errs = errors.Join(errs, err)
				continue
			}
			done = append(done, pulled{im.Ref, im.ID})
		}
		return errors.Join(errs, command.Print(out, done, func() {
			for _, im := range done {
				fmt.Printf("%s is %s\n", im.Ref, shortID(im.ID))
			}
		}))
	})
}

// Prune is "podns prune".
func Prune() *cobra.Command {
	var idle time.Duration
	cmd := &cobra.Command{
		Use:     "prune",
		Short:   "Remove the images that no task uses",
		Long:    `Remove the images that no task uses. Those from "podns load" stay until "podns unload".`,
		Example: "  podns prune\n  podns prune --unused-for 30m",
		Args:    cobra.NoArgs,
	}
	cmd.Flags().DurationVar(&idle, "unused-for", 0, "keep images that were used within this `DURATION`")
	return storeCommand(cmd, func(out command.Output, plugin *config.Node, store *image.Store, _ []string) error {
		sweepErr := removeAbandonedDebugTasks(plugin, store)
		collected, err := store.Collect(idle)
		collected.Images = withLists(collected.Images)
		return errors.Join(sweepErr, err, command.Print(out, collected, func() {
			for _, info := range collected.Images {
				fmt.Printf("removed %s (%s)\n", command.Line(name(info)), shortID(info.ID))
			}
			fmt.Printf("%s removed, %s freed\n", command.Count(len(collected.Images), "image"), units.BytesSize(float64(collected.Freed)))
		}))
	})
}

func withLists(all []image.Info) []image.Info {
	for i, info := range all {
		all[i].Refs, all[i].Holders = command.List(info.Refs), command.List(info.Holders)
	}
	return command.List(all)
}

func name(info image.Info) string {
	if len(info.Refs) == 0 {
		return "<none>"
	}
	var names []string
	for _, ref := range info.Refs {
		var whom []string
		for _, l := range info.Loaded {
			if l.Ref == ref {
				whom = append(whom, audience(l))
			}
		}
		if len(whom) > 0 {
			ref += " (loaded for " + strings.Join(whom, ", ") + ")"
		}
		names = append(names, ref)
	}
	return strings.Join(names, ", ")
}

func shortID(id string) string { return fmt.Sprintf("%.12s", strings.TrimPrefix(id, "sha256:")) }

// removeAbandonedDebugTasks frees the images of those whose command was killed.
func removeAbandonedDebugTasks(plugin *config.Node, store *image.Store) error {
	tasks, errs := debug.List(command.Dirs(plugin))
	for _, task := range tasks {
		if err := task.Remove(store.Release, rmtree.Remove); !errors.Is(err, debug.ErrInUse) {
			errs = errors.Join(errs, err)
		}
	}
	return errs
}
