// Package version holds the version of podns.
package version

// Version is set at link time from a release tag. Nomad refuses to start if a
// plugin's version does not parse.
var Version = "0.1.0-dev"
