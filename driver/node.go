package driver

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sys/unix"

	"podns/driver/config"
	"podns/internal/discovery"
	"podns/sandbox"
)

// node is what the one real plugin process of an agent holds.
type node struct {
	config  *config.Node
	log     hclog.Logger
	pods    *sandbox.Manager
	images  *images
	metrics *metrics
}

// openNode returns the node, taking the data directory on first use.
func (d *driver) openNode() (*node, error) {
	d.nodeMu.Lock()
	defer d.nodeMu.Unlock()
	if d.node != nil {
		return d.node, nil
	}
	if err := checkProcess(); err != nil {
		return nil, err
	}
	cfg := d.config
	dirs, err := makeDirs(cfg.DataDir)
	if err != nil {
		return nil, err
	}
	n := &node{config: cfg, log: d.log, metrics: newMetrics()}
	if n.images, err = openImages(dirs.Data, cfg.Images, n); err != nil {
		return nil, err
	}
	// Shims keep the path, so it must be the same for every driver of this data directory.
	catalog := filepath.Join(dirs.Run, fmt.Sprintf("catalog-%.6x.sock", sha256.Sum256([]byte(dirs.Data))))
	n.pods, err = sandbox.Open(sandbox.Options{
		Dirs: dirs, Executable: "/proc/self/exe", NetNSDir: "/var/run/netns",
		CNI: cfg.CNI, Network: cfg.Network, CDIDirs: cfg.CDIDirs,
		Domain: cfg.Domain, CatalogSocket: catalog,
		Log: d.log, Release: n.images.release, Count: n.metrics.count,
		Event: func(podID string, task sandbox.TaskRecord, message string) {
			d.emit(podID, task.Name, task.ID, message)
		},
	})
	if err != nil {
		return nil, err
	}

	// These last as long as the process.
	go n.images.collect()
	go func() {
		if err := discovery.ServeCatalog(context.Background(), cfg.Catalog, catalog, d.log); err != nil {
			d.log.Error("pods cannot find services", "error", err)
		}
	}()
	if cfg.MetricsAddr != "" {
		go n.serveMetrics()
	}
	d.node = n
	return n, nil
}

func checkProcess() error {
	if os.Geteuid() != 0 {
		return errors.New("podns must run as root: start the Nomad client as root")
	}
	// Tasks execute this binary in their own root, where there is no loader for it.
	const interpreterBase = 7 // AT_BASE
	auxv, _ := unix.Auxv()
	for _, entry := range auxv {
		if entry[0] == interpreterBase && entry[1] != 0 {
			return errors.New("this podns binary is linked dynamically: build it with \"make build\"")
		}
	}
	if err := unix.MountSetattr(-1, "", 0, &unix.MountAttr{}); errors.Is(err, unix.ENOSYS) {
		return errors.New("podns needs Linux 5.12 or later: upgrade the kernel")
	}
	return nil
}

// makeDirs returns the directories without symbolic links, which mounts do not follow.
func makeDirs(dataDir string) (dirs sandbox.Dirs, err error) {
	for path, resolved := range map[string]*string{dataDir: &dirs.Data, sandbox.DefaultRunDir: &dirs.Run} {
		if err = os.MkdirAll(path, 0o700); err == nil {
			*resolved, err = filepath.EvalSymlinks(path)
		}
		if err != nil {
			return dirs, fmt.Errorf("create state directory: %w", err)
		}
	}
	return dirs, nil
}
