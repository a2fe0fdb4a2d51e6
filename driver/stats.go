package driver

import (
	"cmp"
	"runtime"
	"time"

	"github.com/opencontainers/cgroups"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/timestamppb"

	"podns/driver/proto"
)

// sample is a reading of a task's cgroup.
type sample struct {
	*cgroups.Stats
	at time.Time
}

func (d *driver) TaskStats(req *proto.TaskStatsRequest, stream grpc.ServerStreamingServer[proto.TaskStatsResponse]) error {
	t, err := d.task(req.GetTaskId())
	if err != nil {
		return err
	}
	ticker := time.NewTicker(max(cmp.Or(req.GetCollectionInterval().AsDuration(), time.Second), 10*time.Millisecond))
	defer ticker.Stop()
	var last sample
	for {
		// A failure means that the task is ending, and the next sample will tell.
		if stats, err := t.Stats(); err == nil {
			now := sample{stats, time.Now()}
			usage := &proto.ResourceUsage{Cpu: cpuUsage(last, now, t.state.CoreMHz), Memory: memoryUsage(&stats.MemoryStats)}
			if err := stream.Send(&proto.TaskStatsResponse{Stats: &proto.TaskStats{Timestamp: timestamppb.New(now.at), AggResourceUsage: usage}}); err != nil {
				return err
			}
			last = now
		}
		select {
		case <-ticker.C:
		case <-t.Ended():
			return nil
		case <-stream.Context().Done():
			return nil
		}
	}
}

// coreMHz is what Nomad counts for a busy core, which is the unit of its CPU statistics.
func coreMHz(topology *proto.Topology, task *proto.TaskConfig) float64 {
	if cores := topology.GetCores(); len(cores) > 0 {
		var total uint64
		for _, core := range cores {
			total += cmp.Or(core.GetBaseSpeed(), core.GetMaxSpeed(), core.GetGuessSpeed())
		}
		return float64(cmp.Or(topology.GetTotalCompute(), total)) / float64(len(cores))
	}
	// Nomad 1.6 sends no topology, but gives a task's share as a part of the whole node,
	// where later ones leave out what is reserved.
	linux := task.GetResources().GetLinuxResources()
	if linux.GetPercentTicks() <= 0 {
		return 0
	}
	return float64(linux.GetCpuShares()) / linux.GetPercentTicks() / float64(runtime.NumCPU())
}

// cpuUsage gives percentages of one core.
func cpuUsage(last, now sample, coreMHz float64) *proto.CPUUsage {
	usage := &proto.CPUUsage{
		ThrottledPeriods: now.CpuStats.ThrottlingData.ThrottledPeriods,
		ThrottledTime:    now.CpuStats.ThrottlingData.ThrottledTime,
		MeasuredFields: []proto.CPUUsage_Field{
			proto.CPUUsage_SYSTEM_MODE, proto.CPUUsage_USER_MODE, proto.CPUUsage_TOTAL_TICKS,
			proto.CPUUsage_THROTTLED_PERIODS, proto.CPUUsage_THROTTLED_TIME, proto.CPUUsage_PERCENT,
		},
	}
	if last.Stats == nil {
		return usage
	}
	percent := func(before, after uint64) float64 {
		return 100 * float64(after-min(before, after)) / float64(now.at.Sub(last.at))
	}
	before, after := last.CpuStats.CpuUsage, now.CpuStats.CpuUsage
	usage.Percent = percent(before.TotalUsage, after.TotalUsage)
	usage.SystemMode = percent(before.UsageInKernelmode, after.UsageInKernelmode)
	usage.UserMode = percent(before.UsageInUsermode, after.UsageInUsermode)
	usage.TotalTicks = usage.GetPercent() / 100 * coreMHz
	return usage
}

func memoryUsage(m *cgroups.MemoryStats) *proto.MemoryUsage {
	return &proto.MemoryUsage{
		Rss:      cmp.Or(m.Stats["anon"], m.Stats["total_rss"]), // v2's name, and v1's
		Cache:    m.Cache,
		Swap:     m.SwapOnlyUsage.Usage,
		Usage:    m.Usage.Usage,
		MaxUsage: m.Usage.MaxUsage,
		MeasuredFields: []proto.MemoryUsage_Field{
			proto.MemoryUsage_RSS, proto.MemoryUsage_CACHE, proto.MemoryUsage_SWAP, proto.MemoryUsage_USAGE, proto.MemoryUsage_MAX_USAGE,
		},
	}
}
