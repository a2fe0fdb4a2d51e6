package cluster

import (
	"testing"

	"podns/test/testenv"
)

// JoinSubnet gives the outside host one more address, such as "198.19.1.1/24", on
// the link that leads to every node's eth0. It keeps the address for good.
func JoinSubnet(tb testing.TB, address string) {
	tb.Helper()
	testenv.Run(tb, "ip", "address", "replace", address, "dev", bridge)
}
