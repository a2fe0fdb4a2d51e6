package images

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"

	"github.com/spf13/cobra"

	"podns/cli/command"
	"podns/driver/config"
	"podns/image"
)

// Load is "podns load".
func Load() *cobra.Command {
	var (
		name    string
		tenants namespaces
	)
	cmd := &cobra.Command{
		Use:   "load [FILE]",
		Short: `Store the images that "docker save" wrote`,
		Long: `Store the images of a docker or OCI archive, plain or compressed, from FILE or
standard input. Jobs that name them then need no registry. Every job on the node
may use them, unless --namespace says whose. They stay until "podns unload".`,
		Example: "  docker save app:1.4 | podns load\n  podns load --namespace billing ledger.tar.gz",
		Args:    cobra.MaximumNArgs(1),
	}
	cmd.Flags().StringVar(&name, "name", "", "load only this `IMAGE`, or call the archive's one unnamed image so")
	cmd.Flags().Var(&tenants, "namespace", "only for the jobs of the Nomad namespace `NAME`; repeatable")
	storeCommand(cmd, func(out command.Output, _ *config.Node, store *image.Store, args []string) error {
		input, err := openArchive(args)
		if err != nil {
			return err
		}
		defer input.Close()
		done, err := store.Load(cmd.Context(), input, name, tenants)
		if errors.Is(err, image.ErrUnnamed) {
			err = fmt.Errorf("%w: save it by name and tag, or save it alone and pass --name", err)
		}
		return errors.Join(err, printNames(out, "loaded", done))
	})
	cmd.ValidArgsFunction = nil // so that files are offered
	return cmd
}

func openArchive(args []string) (*os.File, error) {
	switch {
	case len(args) > 0 && args[0] != "-":
		return os.Open(args[0])
	case command.IsTerminal(os.Stdin):
		return nil, &command.Exit{Code: command.Usage, Err: errors.New("name an archive, or pipe one in: docker save IMAGE | podns load")}
	}
	return os.Stdin, nil
}

// Unload is "podns unload".
func Unload() *cobra.Command {
	var tenants namespaces
	cmd := &cobra.Command{
		Use:   "unload IMAGE...",
		Short: "Take back the names of loaded images",
		Long: `Take back names that "podns load" gave. Running tasks keep their image, and later
ones ask a registry. The image is then removed like any other that no task uses.`,
		Example: "  podns unload app:1.4\n  podns unload --namespace billing ledger:2",
		Args:    cobra.MinimumNArgs(1),
	}
	cmd.Flags().Var(&tenants, "namespace", "the Nomad namespace `NAME` that it was loaded for; repeatable")
	return storeCommand(cmd, func(out command.Output, _ *config.Node, store *image.Store, refs []string) (errs error) {
		var all []image.Loaded
		for _, ref := range refs {
			done, err := store.Unload(ref, tenants)
			if errors.Is(err, image.ErrNotLoaded) {
				err = fmt.Errorf(`%w: "podns images" shows what is loaded, and for which --namespace`, err)
			}
			all, errs = append(all, done...), errors.Join(errs, err)
		}
		return errors.Join(errs, printNames(out, "unloaded", all))
	})
}

func printNames(out command.Output, verb string, names []image.Loaded) error {
	return command.Print(out, command.List(names), func() {
		for _, l := range names {
			fmt.Printf("%s %s (%s) for %s\n", verb, l.Ref, shortID(l.ID), audience(l))
		}
	})
}

func audience(l image.Loaded) string { return cmp.Or(l.Tenant, "every job") }

// namespaces is a flag. It refuses an empty name, as from a variable that is not set,
// which would otherwise open an image to every job.
type namespaces []string

func (n *namespaces) Set(name string) error {
	if valid, _ := regexp.MatchString(`^[a-zA-Z0-9-]{1,128}$`, name); !valid {
		return errors.New("want one name of letters, digits and dashes; for all namespaces, leave the flag out")
	}
	*n = append(*n, name)
	return nil
}

func (n *namespaces) String() string { return strings.Join(*n, ",") }

func (*namespaces) Type() string { return "string" }
