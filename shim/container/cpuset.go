package container

import (
	"errors"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/opencontainers/cgroups"

	"podns/shim/api"
)

func joinCpuset(c api.Cpuset, pid int) error {
	if c.Dir == "" || !cgroups.PathExists(c.Dir) {
		return nil
	}
	var err error
	if c.CPUs != "" {
		err = errors.Join(inheritMems(c), cgroups.WriteFile(c.Dir, "cpuset.cpus", c.CPUs))
	}
	if err := errors.Join(err, cgroups.WriteCgroupProc(c.Dir, pid)); err != nil {
		return fmt.Errorf("join cpuset: %w", err)
	}
	return nil
}

func inheritMems(c api.Cpuset) error {
	if mems, err := cgroups.ReadFile(c.Dir, "cpuset.mems"); err != nil || strings.TrimSpace(mems) != "" {
		return err
	}
	mems, err := cgroups.ReadFile(filepath.Dir(c.Dir), "cpuset.mems")
	if err != nil {
		return err
	}
	return cgroups.WriteFile(c.Dir, "cpuset.mems", mems)
}
