package layer

import (
	"archive/tar"
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"podns/netns"
	"podns/test/testenv"
)

// FuzzUnpack reads its input as lines of "TYPE NAME [LINK]". Whatever they say, the
// neighbour of the layer must stay as it was. The work is done in a chroot, so that
// a fault that the fuzzer finds harms nothing.
func FuzzUnpack(f *testing.F) {
	for _, seed := range []string{
		"5 d\n0 d/f\n1 g d/f\n6 p",
		"2 l /victim\n0 l/f\n0 l/.wh..wh..opq",
		"2 l ../victim\n1 h l\n5 h\n0 l/.wh.f",
		"5 d\n2 d/l ../..\n1 d d/l/victim",
		"0 .wh.d\n0 d/f\n2 d /\n5 d/victim",
		"0 ../victim/f",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, script string) {
		testenv.Root(t)
		jail := t.TempDir()
		victim := filepath.Join(jail, "victim")
		if err := os.Mkdir(victim, 0o700); err != nil {
			t.Fatal(err)
		}
		before := status(t, victim)
		err := netns.Unshare(netns.Mount, func() error {
			if err := unix.Chroot(jail); err != nil {
				return err
			}
			_, _ = Unpack(t.Context(), archiveOf(script), "/layer", func(int64) error { return nil })
			return nil
		})
		if err != nil {
			t.Fatal(err)
		}
		if entries, _ := os.ReadDir(jail); len(entries) != 2 || status(t, victim) != before {
			t.Errorf("the layer reached outside, where there is now %v", entries)
		}
	})
}

func status(t *testing.T, path string) (stat unix.Stat_t) {
	if err := unix.Lstat(path, &stat); err != nil {
		t.Fatal(err)
	}
	return stat
}

func archiveOf(script string) *bytes.Buffer {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for line := range strings.Lines(script) {
		if words := append(strings.Fields(line), ""); len(words) > 2 {
			_ = w.WriteHeader(&tar.Header{Typeflag: words[0][0], Name: words[1], Linkname: words[2], Mode: 0o777, Uid: 1})
		}
	}
	return &archive
}
