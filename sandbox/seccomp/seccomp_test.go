//go:build seccomp

package seccomp

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"
	"unsafe"

	"github.com/opencontainers/runc/libcontainer/configs"
	runc "github.com/opencontainers/runc/libcontainer/seccomp"
	"github.com/opencontainers/runc/libcontainer/specconv"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"podns/test/testenv"
)

const childVariable = "PODNS_TEST_LOAD_FILTER"

func TestMain(m *testing.M) {
	if config := os.Getenv(childVariable); config != "" {
		loadAndWait(config)
	}
	os.Exit(m.Run())
}

// loadAndWait has libcontainer load a filter, and stays so that it can be read back.
func loadAndWait(encoded string) {
	runtime.LockOSThread()
	var config configs.Seccomp
	if err := json.Unmarshal([]byte(encoded), &config); err != nil {
		log.Fatal(err)
	}
	if _, err := runc.InitSeccomp(&config); err != nil {
		log.Fatal(err)
	}
	fmt.Println(unix.Gettid())
	_, _ = io.Copy(io.Discard, os.Stdin)
	os.Exit(0)
}

// libcontainersFilter asks the kernel for the program that libcontainer loads for rules.
func libcontainersFilter(t *testing.T, rules *specs.LinuxSeccomp) []byte {
	config, err := specconv.SetupSeccomp(rules)
	testenv.Must(t, err)
	encoded, err := json.Marshal(config)
	testenv.Must(t, err)
	child := exec.Command(os.Args[0])
	child.Env, child.Stderr = []string{childVariable + "=" + string(encoded)}, os.Stderr
	_, err = child.StdinPipe()
	testenv.Must(t, err)
	stdout, err := child.StdoutPipe()
	testenv.Must(t, err)
	testenv.Must(t, child.Start())
	defer func() { _, _ = child.Process.Kill(), child.Wait() }()
	var thread int
	_, err = fmt.Fscan(bufio.NewReader(stdout), &thread)
	testenv.Must(t, err)

	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	testenv.Must(t, unix.PtraceSeize(thread))
	defer func() { _ = unix.PtraceDetach(thread) }()
	testenv.Must(t, unix.PtraceInterrupt(thread))
	_, err = unix.Wait4(thread, nil, unix.WALL, nil)
	testenv.Must(t, err)
	program := make([]byte, unix.BPF_MAXINSNS*8)
	n, _, errno := unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_SECCOMP_GET_FILTER, uintptr(thread), 0, uintptr(unsafe.Pointer(&program[0])), 0, 0)
	if errno != 0 {
		t.Fatal("read the filter back: ", errno)
	}
	return program[:n*8]
}

// judge returns a function that gives a program's verdict on a call whose arguments all equal arg.
func judge(t *testing.T, program []byte) func(arch, call uint32, arg uint64) uint32 {
	raw := make([]bpf.RawInstruction, len(program)/8)
	_, err := binary.Decode(program, binary.NativeEndian, raw)
	testenv.Must(t, err)
	instructions, _ := bpf.Disassemble(raw)
	vm, err := bpf.NewVM(instructions)
	testenv.Must(t, err)
	return func(arch, call uint32, arg uint64) uint32 {
		// struct seccomp_data of a little-endian machine; the VM reads words big-endian.
		data := make([]byte, 64)
		binary.BigEndian.PutUint32(data, call)
		binary.BigEndian.PutUint32(data[4:], arch)
		for at := 16; at < len(data); at += 8 {
			binary.BigEndian.PutUint64(data[at:], arg<<32|arg>>32)
		}
		verdict, err := vm.Run(data)
		testenv.Must(t, err)
		return uint32(verdict)
	}
}

func TestFilterGivesTheSameVerdictsAsLibcontainers(t *testing.T) {
	testenv.Root(t)
	const custom = `{"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [
		{"names": ["chmod", "fchmodat", "no_such_call"], "action": "SCMP_ACT_ERRNO", "errnoRet": 13},
		{"names": ["reboot"], "action": "SCMP_ACT_KILL_PROCESS"},
		{"names": ["personality"], "action": "SCMP_ACT_TRAP", "args": [
			{"index": 0, "value": 8, "op": "SCMP_CMP_EQ"}, {"index": 0, "value": 40, "op": "SCMP_CMP_EQ"}]}]}`
	for name, c := range map[string]struct {
		profile string
		caps    []string
	}{
		"default":           {caps: []string{"CAP_CHOWN", "CAP_SYS_CHROOT"}},
		"more capabilities": {caps: []string{"CAP_SYS_ADMIN", "CAP_SYS_PTRACE"}},
		"custom":            {profile: custom},
	} {
		t.Run(name, func(t *testing.T) {
			filter, err := new(Compiler).Compile(c.profile, c.caps)
			testenv.Must(t, err)
			rules, err := resolve(c.profile, c.caps)
			testenv.Must(t, err)
			ours, theirs := judge(t, filter.Program), judge(t, libcontainersFilter(t, rules))

			// Every call is tried with the values around each that any rule names.
			args := []uint64{0, 1 << 32, 1<<64 - 1}
			for _, rule := range rules.Syscalls {
				for _, arg := range rule.Args {
					args = append(args, arg.Value-1, arg.Value, arg.Value+1)
				}
			}
			verdicts := map[uint32]bool{}
			for _, arch := range []uint32{unix.AUDIT_ARCH_X86_64, unix.AUDIT_ARCH_I386, unix.AUDIT_ARCH_AARCH64, unix.AUDIT_ARCH_ARM} {
				for number := range uint32(2 * 600) {
					call := number/2 | number%2*x32Bit
					for _, arg := range args {
						got, want := ours(arch, call, arg), theirs(arch, call, arg)
						if got != want {
							t.Fatalf("architecture %#x, call %#x, arguments %#x: verdict %#x, want %#x", arch, call, arg, got, want)
						}
						verdicts[got] = true
					}
				}
			}
			if len(verdicts) < 4 {
				t.Errorf("only the verdicts %v came up", verdicts)
			}
		})
	}
}

func TestBadProfileIsNamed(t *testing.T) {
	for profile, want := range map[string]string{
		`{`:                                    "Decoding",
		`{"defaultAction": "SCMP_ACT_NOTIFY"}`: "SCMP_ACT_NOTIFY",
		`{"defaultAction": "SCMP_ACT_ALLOW", "architectures": ["SCMP_ARCH_VAX"]}`: "VAX",
	} {
		if _, err := new(Compiler).Compile(profile, nil); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", profile, err, want)
		}
	}
}

func TestProfileFromWindowsMeansTheSame(t *testing.T) {
	profile := `{"defaultAction": "SCMP_ACT_ALLOW",` + strings.Repeat("\r\n", 5000) + `"syscalls": [{"names": ["mkdirat"], "action": "SCMP_ACT_ERRNO"}]}`
	want, err := new(Compiler).Compile(profile, nil)
	testenv.Must(t, err)
	for _, saved := range testenv.AsOnWindows(t, profile) {
		if got, err := new(Compiler).Compile(saved, nil); err != nil || !bytes.Equal(got.Program, want.Program) {
			t.Errorf("%.8q: got another filter, or %v", saved, err)
		}
	}
}
