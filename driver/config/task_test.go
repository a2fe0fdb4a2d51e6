package config_test

import (
	"fmt"
	"strings"
	"testing"

	"podns/driver/config"
	"podns/driver/proto"
	"podns/driver/schema"
	"podns/driver/translate"
)

func TestTaskLimits(t *testing.T) {
	block := config.DefaultPlugin()
	node, err := block.Resolve()
	if err != nil {
		t.Fatal(err)
	}
	nomad := &proto.TaskConfig{Name: "web", AllocId: "id", AllocDir: t.TempDir()}
	for key, limit := range map[string]int{
		"volumes": 512, "mount": 512, "devices": 512, "extra_hosts": 4096, "labels": 4096, "ports": 16384,
		"sysctl": 256, "cap_add": 256, "cap_drop": 256, "security_opt": 256, "group_add": 1024, "args": 262144,
	} {
		for _, count := range []int{limit, limit + 1} {
			var keys config.Task
			if err := schema.Decode(map[string]any{key: entries(key, count)}, &keys); err != nil {
				t.Fatal(err)
			}
			// Within the limit the entries are judged, and found wanting for other reasons.
			_, err := translate.Task(node, nomad, &keys)
			if refused := err != nil && strings.Contains(err.Error(), fmt.Sprint("limit of ", limit)); refused != (count > limit) {
				t.Errorf("%d of %s: %.200v", count, key, err)
			}
		}
	}
}

// entries returns a value for key, as a parsed job would hold it.
func entries(key string, count int) any {
	if key != "labels" && key != "sysctl" {
		return make([]any, count)
	}
	all := map[string]any{}
	for i := range count {
		all[fmt.Sprint(i)] = ""
	}
	return all
}
