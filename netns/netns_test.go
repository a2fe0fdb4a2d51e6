package netns_test

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sync/errgroup"

	"podns/netns"
	"podns/test/testenv"
)

func inode(t *testing.T, path string) uint64 {
	t.Helper()
	ino, err := netns.Inode(path)
	if err != nil {
		t.Fatal(err)
	}
	return ino
}

func isIn(want uint64) error {
	got, err := netns.Inode(netns.Net.Current())
	if err == nil && got != want {
		err = fmt.Errorf("thread is in namespace %d, want %d", got, want)
	}
	return err
}

func TestDoMovesOnlyTheWork(t *testing.T) {
	paths := []string{testenv.NetNS(t), testenv.NetNS(t)}
	host := inode(t, "/proc/self/ns/net")
	var g errgroup.Group
	for i := range 200 {
		path := paths[i%2]
		want := inode(t, path)
		g.Go(func() error {
			return errors.Join(netns.Do(path, func() error { return isIn(want) }), isIn(host))
		})
	}
	if err := g.Wait(); err != nil {
		t.Fatal(err)
	}
	if got := inode(t, "/proc/self/ns/net"); got != host {
		t.Fatalf("the main thread moved from %d to %d", host, got)
	}
}

func TestCreateRaisesLoopback(t *testing.T) {
	err := netns.Do(testenv.NetNS(t), func() error {
		lo, err := net.InterfaceByName("lo")
		if err == nil && lo.Flags&net.FlagUp == 0 {
			err = errors.New("lo is down")
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
}

func TestHalfMadePinIsGoneAndRemovable(t *testing.T) {
	testenv.Root(t)
	path := filepath.Join(t.TempDir(), "net")
	if err := os.WriteFile(path, nil, 0o400); err != nil {
		t.Fatal(err)
	}
	for range 2 {
		if _, err := netns.Inode(path); !errors.Is(err, netns.ErrGone) {
			t.Fatalf("Inode: %v, want ErrGone", err)
		}
		if err := netns.Remove(path); err != nil {
			t.Fatal(err)
		}
	}
}
