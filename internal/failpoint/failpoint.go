// Package failpoint lets tests crash podns between any two steps. The points exist
// only in binaries built with the "failpoints" tag.
//
// Such a binary leaves a file named for each point it passes in [SeenDir], so a
// test can learn all the steps of an operation by running it once. A process that
// reaches a point whose name is a file in [ArmedDir] removes that file and dies
// of SIGKILL.
package failpoint

// The directories through which a test talks to the processes under test.
const (
	SeenDir  = "/run/podns-failpoints/seen"
	ArmedDir = "/run/podns-failpoints/armed"
)
