// Command podns is a Nomad task driver that runs a task group as a pod.
//
// The one binary has several roles, and this file only picks among them. Two more,
// the pause and the stage, take over before Go starts: see package stage.
package main

import (
	"os"

	"podns/cli"
	"podns/cni/builtin"
	"podns/driver"
	"podns/shim"
	"podns/shim/api"
	"podns/shim/container"
)

func main() {
	switch {
	case os.Getenv("_LIBCONTAINER_INITTYPE") != "":
		container.Init()
	case os.Args[0] == api.Name:
		shim.Main()
	case os.Getenv("CNI_COMMAND") != "":
		builtin.Main()
	case driver.LaunchedByNomad():
		driver.Serve()
	default:
		os.Exit(cli.Main())
	}
}
