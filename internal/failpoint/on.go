//go:build failpoints

package failpoint

import (
	"os"
	"path/filepath"
	"syscall"
)

// Hit marks a step after which a crash must be survivable, and crashes if armed.
func Hit(name string) {
	_ = os.WriteFile(filepath.Join(SeenDir, name), nil, 0o600) // no directory: nobody is asking
	if os.Remove(filepath.Join(ArmedDir, name)) == nil {
		_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
		select {}
	}
}
