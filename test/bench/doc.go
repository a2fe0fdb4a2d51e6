// Package bench measures podns beside Nomad's exec and raw_exec drivers, in one run
// on one real cluster. Run it with "make bench"; docs/performance.md gives the method.
package bench
