// Package embedded is the small executable inside the podns binary: see shim/podns-shim.
package embedded

import (
	_ "embed"
	"errors"
)

// Shim is the executable. The file is empty in the repository, and scripts/build lays
// the real one over it.
//
//go:embed podns-shim
var Shim []byte

// Check reports why [Shim] cannot be used.
func Check() error {
	if len(Shim) == 0 {
		return errors.New(`this podns binary lacks the executable that pods run: build it with "make build"`)
	}
	return nil
}
