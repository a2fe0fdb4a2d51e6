package discovery

import "time"

// The shortest interval that TCP keepalives can have.
func init() { probeInterval = time.Second }
