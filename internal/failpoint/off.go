//go:build !failpoints

package failpoint

// Hit marks a step after which a crash must be survivable. It does nothing here.
func Hit(string) {}
