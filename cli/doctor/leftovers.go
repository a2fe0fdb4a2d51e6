package doctor

import (
	"os"
	"slices"
	"strings"

	"podns/cli/command"
	"podns/cli/images"
	"podns/driver/config"
	"podns/sandbox/debug"
	"podns/sandbox/inspect"
)

// leftovers only warns: a pod that is being started or removed may look like one.
func (e *exam) leftovers() string {
	const collects = "start Nomad, whose driver removes it; if it is running, its log tells why it cannot"
	dirs := command.Dirs(e.plugin)
	holders := e.imageHolders() // first, since a task is recorded before its hold
	pods, err := inspect.Pods(dirs)
	e.fail(err)
	for _, pod := range pods {
		for _, task := range pod.Tasks {
			holders = slices.DeleteFunc(holders, func(holder string) bool { return holder == task.Holder })
		}
		e.failingDELs(pod)
		switch {
		case pod.Over != "" && len(pod.FailingDELs) > 0: // which is why it is still there
		case pod.Over != "":
			e.notef(command.Warn, "pod %s of job %q is over (%s) but still there: %s", pod.ID, pod.Job, pod.Over, collects)
		case pod.Damage != nil:
			e.notef(command.Warn, `pod %s: %v: replace it with "nomad alloc stop %.8[1]s"`, pod.ID, pod.Damage)
		case pod.ShimPid == 0 && slices.ContainsFunc(pod.Tasks, func(t inspect.Task) bool { return len(t.Pids) > 0 }):
			e.notef(command.Warn, "pod %s of job %q has lost its shim, so nobody reads its tasks' output: start Nomad, whose driver restarts them", pod.ID, pod.Job)
		}
	}
	debugTasks, err := debug.List(dirs)
	e.fail(err)
	abandoned := 0
	for _, task := range debugTasks {
		holders = slices.DeleteFunc(holders, func(holder string) bool { return holder == task.Holder() })
		if task.Abandoned() {
			abandoned++
		}
	}
	if abandoned > 0 {
		e.notef(command.Warn, `files are left of %s whose command was killed: run "podns prune"`, command.Count(abandoned, "debug task"))
	}
	if len(holders) > 0 {
		e.notef(command.Warn, "images are held for tasks that are gone (%s): if this lasts, drain the node and delete %s",
			strings.Join(holders, ", "), config.ImageDir(dirs.Data))
	}
	return "none, among " + command.Count(len(pods), "pod")
}

func (e *exam) imageHolders() (holders []string) {
	dir := config.ImageDir(e.plugin.DataDir)
	if _, err := os.Stat(dir); err != nil { // opening the store would make it
		return nil
	}
	store, err := images.Open(e.plugin)
	if err == nil {
		holders, err = store.Holders()
	}
	if err != nil {
		e.notef(command.Warn, "%v: if this lasts, drain the node and delete %s", err, dir)
	}
	return holders
}
