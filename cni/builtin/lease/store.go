package builtin

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"podns/internal/failpoint"
	"podns/internal/state"
)

// The state lives as long as the links and rules that it describes: until a reboot.
//
//	driver-settings.json      what the driver published; too long to be a bridge's name
//	BRIDGE/                   locked with flock for every operation
//	  bridge.json             how the host was last set up
//	  cursor                  the slot to try next
//	  leases/ID               a pod's addresses and ports
//	  addrs/IP                a symlink to the lease that has this address
//	  unswept/IP              that symlink once it is freed, until the address's flows are deleted
//	  ports/6-80/ID           empty: this lease may have TCP port 80 on some address
const (
	stateRoot     = "/run/podns/net"
	publishedPath = stateRoot + "/driver-settings.json"
	formatVersion = 1
)

var (
	errDamaged = errors.New("the record is damaged")
	errFull    = errors.New("no address is free")
)

type header struct {
	Version int `json:"version"`
}

type published struct {
	header
	Settings
}

// A setup records how the host was prepared for a bridge.
type setup struct {
	header
	Settings  Settings       `json:"settings"`
	Subnets   []netip.Prefix `json:"subnets"`   // those of Settings, and earlier ones that had pods
	MTU       int            `json:"mtu"`       // never 0
	Firewalls []firewall     `json:"firewalls"` // those that were opened
}

// A lease is one pod's share of a bridge.
type lease struct {
	header
	ID        string    `json:"id"`
	Network   string    `json:"network,omitempty"` // the conflist that made it; empty for the driver
	Interface string    `json:"interface"`
	Addrs     []Address `json:"addrs"`
	Bindings  []binding `json:"bindings,omitempty"`
}

// damaged reports that nothing is known of the lease but its ID.
func (l *lease) damaged() bool { return l.Interface == "" }

func (l *lease) addrs() (addrs []netip.Addr) {
	for _, addr := range l.Addrs {
		addrs = append(addrs, addr.Prefix.Addr())
	}
	return addrs
}

func readRecord[T any](path string) (T, error) {
	var (
		record T
		head   header
	)
	data, err := os.ReadFile(path)
	if err != nil {
		return record, err
	}
	if json.Unmarshal(data, &head) == nil && head.Version > formatVersion {
		return record, fmt.Errorf("read %q: format %d is from a newer podns: put the same binary in plugin_dir and cni_path", path, head.Version)
	}
	if err := json.Unmarshal(data, &record); err != nil {
		return record, fmt.Errorf("read %q: %w: %w", path, errDamaged, err)
	}
	return record, nil
}

// names lists a directory, which may be missing, without unfinished writes.
func names(dir string) ([]string, error) {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var list []string
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), ".") {
			list = append(list, entry.Name())
		}
	}
	return list, err
}

// listAddrs is names for a directory whose entries are addresses.
func listAddrs(dir string) (addrs []netip.Addr, err error) {
	list, err := names(dir)
	for _, name := range list {
		if addr, err := netip.ParseAddr(name); err == nil {
			addrs = append(addrs, addr)
		}
	}
	return addrs, err
}

// present is false only on proof, and does not follow a symlink.
func present(path string) bool {
	_, err := os.Lstat(path)
	return !errors.Is(err, fs.ErrNotExist)
}

// eachBridge calls fn with each bridge that has been used since boot, locked.
func eachBridge(fn func(*bridge) error) error {
	list, err := names(stateRoot)
	errs := []error{err}
	for _, name := range list {
		if !validBridge(name) {
			continue
		}
		b, err := openBridge(name)
		if err == nil {
			err = fn(b)
			b.close()
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

// eachLease calls fn with a pod's lease on each bridge where it has one.
func eachLease(id string, fn func(*bridge, *lease) error) error {
	if err := validateID(id); err != nil {
		return err
	}
	return eachBridge(func(b *bridge) error {
		l, err := b.lease(id)
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		} else if err != nil {
			return err
		}
		return fn(b, l)
	})
}

func (b *bridge) path(elem ...string) string {
	return filepath.Join(stateRoot, b.name, filepath.Join(elem...))
}

func (b *bridge) lease(id string) (*lease, error) {
	l, err := readRecord[lease](b.path("leases", id))
	if errors.Is(err, errDamaged) {
		l, err = lease{}, nil
	}
	l.ID = id
	return &l, err
}

func (b *bridge) leases() ([]*lease, error) {
	ids, err := names(b.path("leases"))
	if err != nil {
		return nil, err
	}
	leases := make([]*lease, len(ids))
	for i, id := range ids {
		if leases[i], err = b.lease(id); err != nil {
			return nil, err
		}
	}
	return leases, nil
}

func (b *bridge) saveLease(l *lease) error {
	l.Version = formatVersion
	return state.WriteJSON(b.path("leases", l.ID), l)
}

func (b *bridge) eraseLease(l *lease) (err error) {
	addrs := l.addrs()
	if l.damaged() {
		if addrs, err = listAddrs(b.path("addrs")); err != nil {
			return err
		}
	}
	for _, addr := range addrs {
		// After a crash inside allocate, the address may have gone to another pod.
		if target, _ := os.Readlink(b.addrPath(addr)); filepath.Base(target) == l.ID {
			if err := os.Rename(b.addrPath(addr), b.unsweptPath(addr)); err != nil {
				return err
			}
			b.sweep.Addrs = true
		}
	}
	return os.RemoveAll(b.path("leases", l.ID))
}

func (b *bridge) addrPath(addr netip.Addr) string    { return b.path("addrs", addr.String()) }
func (b *bridge) unsweptPath(addr netip.Addr) string { return b.path("unswept", addr.String()) }

// allocate gives l addresses and saves it. It goes round the subnet, so the first
// slot that it tries is nearly always free and a freed address rests before reuse.
func (b *bridge) allocate(l *lease, s Settings) error {
	slot, err := b.freeSlot(s)
	if errors.Is(err, errFull) {
		if err := b.releaseAll(b.dead); err != nil {
			return err
		}
		slot, err = b.freeSlot(s)
	}
	if err != nil {
		return err
	}
	l.Addrs = s.addresses(slot)
	if err := b.saveLease(l); err != nil {
		return err
	}
	failpoint.Hit("builtin.leased")
	// The cursor moves first, so that an address which cannot be swept fails only this pod.
	if err := os.WriteFile(b.path("cursor"), []byte(strconv.Itoa(slot+1)), 0o600); err != nil {
		return err
	}
	if err := b.sweepAddrs(l.addrs()); err != nil { // in case their last owner's sweep is late, or lost
		return err
	}
	for _, addr := range l.addrs() {
		path := b.addrPath(addr)
		if err := errors.Join(os.RemoveAll(path), os.Symlink("../leases/"+l.ID, path)); err != nil {
			return err
		}
	}
	failpoint.Hit("builtin.addressed")
	return nil
}

func (b *bridge) freeSlot(s Settings) (int, error) {
	text, _ := os.ReadFile(b.path("cursor")) // only a hint
	cursor, _ := strconv.ParseUint(string(text), 10, 16)
	taken := func(addr Address) bool {
		_, err := os.Stat(b.addrPath(addr.Prefix.Addr()))
		return !errors.Is(err, fs.ErrNotExist)
	}
	for i := range s.capacity() {
		if slot := (int(cursor) + i) % s.capacity(); !slices.ContainsFunc(s.addresses(slot), taken) {
			return slot, nil
		}
	}
	return 0, fmt.Errorf("%w: subnet %v is full with %d pods: set a larger one in network.subnets", errFull, s.Subnets, s.capacity())
}

// releaseAll releases the leases that are unwanted.
func (b *bridge) releaseAll(unwanted func(*lease) bool) error {
	leases, err := b.leases()
	errs := []error{err}
	for _, l := range leases {
		if unwanted(l) {
			errs = append(errs, b.release(l))
		}
	}
	return errors.Join(errs...)
}
