package seccomp

import (
	"encoding/binary"
	"math"

	"github.com/opencontainers/runtime-spec/specs-go"
	libseccomp "github.com/seccomp/libseccomp-golang"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// abi is a range of system call numbers under one audit architecture.
type abi struct{ audit, last uint32 }

// x32 shares amd64's audit architecture, and sets this bit in its call numbers.
const x32Bit = 1 << 30

func abiOf(arch libseccomp.ScmpArch) (abi, bool) {
	a, ok := map[libseccomp.ScmpArch]abi{
		libseccomp.ArchAMD64: {unix.AUDIT_ARCH_X86_64, x32Bit - 1},
		libseccomp.ArchX32:   {unix.AUDIT_ARCH_X86_64, math.MaxUint32},
		libseccomp.ArchX86:   {unix.AUDIT_ARCH_I386, math.MaxUint32},
		libseccomp.ArchARM64: {unix.AUDIT_ARCH_AARCH64, math.MaxUint32},
		libseccomp.ArchARM:   {unix.AUDIT_ARCH_ARM, math.MaxUint32},
	}[arch]
	return a, ok
}

// enosysPrologue makes calls newer than any in the profile fail with ENOSYS, as
// runc does. libc falls back to an older call on that error, but not on EPERM.
func enosysPrologue(rules *specs.LinuxSeccomp, arches []libseccomp.ScmpArch) ([]byte, error) {
	switch rules.DefaultAction {
	case specs.ActAllow, specs.ActLog, specs.ActTrace:
		return nil, nil
	}
	const numberOffset, archOffset = 0, 4 // in struct seccomp_data
	var program []bpf.Instruction
	for _, arch := range arches {
		a, known := abiOf(arch)
		newest := newestCall(rules, arch)
		if !known || newest <= 0 {
			continue
		}
		program = append(program,
			bpf.LoadAbsolute{Off: archOffset, Size: 4},
			bpf.JumpIf{Cond: bpf.JumpEqual, Val: a.audit, SkipFalse: 4},
			bpf.LoadAbsolute{Off: numberOffset, Size: 4},
			bpf.JumpIf{Cond: bpf.JumpGreaterThan, Val: uint32(newest), SkipFalse: 2},
			bpf.JumpIf{Cond: bpf.JumpGreaterThan, Val: a.last, SkipTrue: 1},
			bpf.RetConstant{Val: unix.SECCOMP_RET_ERRNO | uint32(unix.ENOSYS)},
		)
	}
	raw, err := bpf.Assemble(program)
	if err != nil {
		return nil, err
	}
	return binary.Append(nil, binary.NativeEndian, raw)
}

func newestCall(rules *specs.LinuxSeccomp, arch libseccomp.ScmpArch) (newest libseccomp.ScmpSyscall) {
	for _, rule := range rules.Syscalls {
		for _, name := range rule.Names {
			if call, err := libseccomp.GetSyscallFromNameByArch(name, arch); err == nil {
				newest = max(newest, call)
			}
		}
	}
	return newest
}
