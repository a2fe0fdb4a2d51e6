// Package proto is Nomad's task driver protocol, as far as podns speaks it.
//
// Only service names, method names, field numbers and the name of RecoverableError
// cross the wire, so fields that podns never reads are left out. Run "make proto"
// after editing a .proto file.
package proto
