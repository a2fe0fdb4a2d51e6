// Package faults breaks things under running jobs, on a real Nomad. After each fault,
// tasks must be untouched or restarted with an event that names the cause, and nothing
// may be left once their job stops.
package faults
