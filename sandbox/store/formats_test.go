package store

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"podns/internal/state"
	"podns/test/testenv"
)

// The files in testdata/v1 were written by the first format's code. Never edit them.

const fixturePod = "ae3c023e-002b-93a1-42ee-4d9a68ee9767"

func storedPod(t *testing.T, onDisk, inRun, task []byte) Pod {
	t.Helper()
	dirs := Dirs{Data: t.TempDir(), Run: t.TempDir()}.Pod(fixturePod)
	for path, content := range map[string][]byte{
		filepath.Join(dirs.Data, "pod.json"):      onDisk,
		filepath.Join(dirs.Run, "pod.json"):       inRun,
		filepath.Join(dirs.Run, "tasks/web.json"): task,
	} {
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, content, 0o600)); err != nil {
			t.Fatal(err)
		}
	}
	return dirs
}

func TestFirstFormatIsReadWhole(t *testing.T) {
	pod, task := testenv.Fixture(t, "v1/pod.json"), testenv.Fixture(t, "v1/task.json")
	for name, dirs := range map[string]Pod{
		"on disk": storedPod(t, pod, nil, task),
		"in run":  storedPod(t, pod[:len(pod)/2], pod, task),
	} {
		t.Run(name, func(t *testing.T) {
			podRecord, podErr := dirs.Read()
			taskRecord, taskErr := dirs.ReadTask("web")
			if err := errors.Join(podErr, taskErr); err != nil {
				t.Fatal(err)
			}
			testenv.KeepsAll(t, pod, podRecord)
			testenv.KeepsAll(t, task, taskRecord)
		})
	}
}

func TestLaterFormatIsNotTakenForDamage(t *testing.T) {
	for text, wantNewer := range map[string]bool{
		`{"version": 2, "id": {"changed": "type"}}`:                                     true,
		`{"version": 2, "needs": ["later"], "id": "` + fixturePod + `", "name": "web"}`: true,
		`{"version": 1, "id": "another's"}`:                                             false,
		`{"version": 1, "id": "ae3c`:                                                    false,
		`{}`:                                                                            false,
		``:                                                                              false,
	} {
		dirs := storedPod(t, []byte(text), []byte(text), []byte(text))
		_, podErr := dirs.Read()
		_, taskErr := dirs.ReadTask("web")
		for _, err := range []error{podErr, taskErr} {
			if err == nil || errors.Is(err, state.ErrNewer) != wantNewer {
				t.Errorf("%s: got %v", text, err)
			}
		}
	}
}
