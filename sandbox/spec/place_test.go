package spec

import "testing"

func TestPlace(t *testing.T) {
	const podShm = 64
	shared := Settings{Share: Share{IPC: true, UTS: true}, ShmSize: podShm}
	named := shared
	named.Hostname = "stated"
	for name, tc := range map[string]struct {
		settings Settings
		task     Task
		want     Place
	}{
		"in the pod":                {shared, Task{}, Place{"pod", UTSPin, IPCPin, podShm}},
		"nothing shared":            {Settings{ShmSize: podShm}, Task{ShmSize: 1}, Place{"pod", "", "", 1}},
		"shared memory only grows":  {shared, Task{ShmSize: 1}, Place{"pod", UTSPin, IPCPin, podShm}},
		"a name of its own":         {shared, Task{UTS: Private, Hostname: "own"}, Place{"own", "", IPCPin, podShm}},
		"on the host's network":     {shared, Task{Net: OnHost}, Place{"node", HostUTSPin, IPCPin, podShm}},
		"there, with a stated name": {named, Task{Net: OnHost}, Place{"stated", UTSPin, IPCPin, podShm}},
		"in the host's uts and ipc": {named, Task{UTS: OnHost, IPC: OnHost}, Place{"node", "", "", podShm}},
	} {
		site := Site{Pod: &Pod{Hostname: "pod", Settings: &tc.settings}, NodeName: "node"}
		if got := site.Place(&tc.task); got != tc.want {
			t.Errorf("%s: got %+v, want %+v", name, got, tc.want)
		}
	}
}
