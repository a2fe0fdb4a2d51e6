// Package oracle runs the same jobs under Nomad's docker driver, on a real Docker Engine,
// and under podns, and compares what their tasks see. Run it with "make test-e2e".
package oracle
