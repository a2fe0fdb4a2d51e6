package translate

import (
	"os"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"podns/driver/config"
	"podns/driver/policy"
	"podns/driver/schema"
	"podns/image"
	"podns/test/testenv"
)

// documented returns the status that docs/docker.md gives each key.
func documented(t *testing.T) map[string]string {
	t.Helper()
	page, err := os.ReadFile("../../docs/docker.md")
	testenv.Must(t, err)
	statuses := map[string]string{}
	for _, row := range regexp.MustCompile("(?m)^\\| (`.*?`) \\| (honoured|in part|no effect|refused) \\|").FindAllStringSubmatch(string(page), -1) {
		for key := range strings.SplitSeq(strings.ReplaceAll(row[1], "`", ""), ", ") {
			if statuses[key] != "" {
				t.Errorf("%s is in the table twice", key)
			}
			statuses[key] = row[2]
		}
	}
	return statuses
}

func TestDocsGiveTheStatusOfEveryKey(t *testing.T) {
	statuses := documented(t)
	for _, key := range schema.Keys[config.Task]() {
		// The table describes the keys of mounts under mount.
		if statuses[key] == "" && !strings.HasPrefix(key, "mounts.") {
			t.Errorf("%s is not in the table", key)
		}
		delete(statuses, key)
	}
	for key := range statuses {
		t.Errorf("%s is in the table, but is no key", key)
	}
}

// fill gives a field a value other than its zero.
func fill(v reflect.Value) {
	switch v.Kind() {
	case reflect.Bool:
		v.SetBool(true)
	case reflect.Int64:
		v.SetInt(7)
	case reflect.String:
		v.SetString("x")
	case reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 1, 1))
		fill(v.Index(0))
	case reflect.Map:
		element := reflect.New(v.Type().Elem()).Elem()
		fill(element)
		v.Set(reflect.MakeMap(v.Type()))
		v.SetMapIndex(reflect.ValueOf("x"), element)
	case reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		fill(v.Elem())
	default:
		for i := range v.NumField() {
			fill(v.Field(i))
		}
	}
}

// Whatever its value, a key must change the plan or be named in an error, unless the
// docs say that it has no effect. That also holds for any key that is added.
func TestNoKeyIsSilentlyIgnored(t *testing.T) {
	statuses := documented(t)
	r := newRequest(t, config.Task{CPUHardLimit: true}) // which cpu_cfs_period depends on
	r.grant(policy.Grant{Privileged: true})
	outcome := func(keys config.Task) (*Plan, error) {
		plan, err := Task(r.node, r.nomad, &keys)
		if err == nil {
			// What only UseImage reads of the keys.
			plan.Task.OCI.Process.Args, plan.keys = plan.argv(image.Config{}), nil
		}
		return plan, err
	}
	base, err := outcome(r.keys)
	testenv.Must(t, err)
	for field := range reflect.TypeFor[config.Task]().Fields() {
		key, _, _ := strings.Cut(field.Tag.Get("key"), ",")
		keys := r.keys
		if value := reflect.ValueOf(&keys).Elem().FieldByIndex(field.Index); key == "cpu_hard_limit" {
			value.SetZero()
		} else {
			fill(value)
		}
		switch plan, err := outcome(keys); {
		case statuses[key] == "refused":
			wantError(t, err, key+" is not supported")
		case err != nil:
			wantError(t, err, strings.TrimSuffix(key, "s"))
		case reflect.DeepEqual(plan, base) && statuses[key] != "no effect":
			t.Errorf("%s changes nothing, yet is documented as %s", key, statuses[key])
		}
	}
}

func TestBadValuesNameTheRemedy(t *testing.T) {
	for remedy, keys := range map[string]config.Task{
		"want source:target":              {Volumes: []string{"/lone"}},
		`unknown option "rx"`:             {Volumes: []string{"local:/x:rx"}},
		"other than /":                    {Volumes: []string{"local:/x/.."}},
		"a bind mount needs a source":     {Mount: []config.Mount{{Type: "bind", Target: "/x"}}},
		"a tmpfs takes no source":         {Mounts: []config.Mount{{Type: "tmpfs", Source: "x", Target: "/x"}}},
		"put arguments in args":           {Image: "app", Command: "sh "},
		"need an image":                   {Command: "sh", ForcePull: true},
		"is not name:address":             {ExtraHosts: []string{"db"}},
		"is not a host name":              {ExtraHosts: []string{"db\n192.0.2.1 bank:192.0.2.2"}},
		"add pid to podns_share":          {PIDMode: "container:db-" + allocID},
		"would change the host":           {NetworkMode: "host", Sysctl: map[string]string{"net.ipv4.tcp_syncookies": "0"}},
		`hostname cannot be set with uts`: {Hostname: "shop", UTSMode: "host"},
		`give each a "to"`:                {PortMap: map[string]int64{"http": 80}},
		`device "nvidia/gpu"`:             {Runtime: "nvidia"},
		"privileged = true":               {Volumes: []string{"local:/x:rshared"}},
		"more than the limit":             {Volumes: slices.Repeat([]string{"local:/x"}, 513)},
	} {
		newRequest(t, keys).wantError(t, remedy)
	}
}

func TestGPUsAreThoseThatNomadGave(t *testing.T) {
	r := newRequest(t, config.Task{})
	r.nomad.DeviceEnv = map[string]string{"NVIDIA_VISIBLE_DEVICES": "GPU-a,GPU-b"}
	r.nomad.Env["NVIDIA_VISIBLE_DEVICES"] = "all"
	equal(t, "devices", r.plan(t).Task.CDIDevices, []string{"nvidia.com/gpu=GPU-a", "nvidia.com/gpu=GPU-b"})
}

func TestDefaultHostnameIsOneLabel(t *testing.T) {
	for group, want := range map[string]string{
		"web": "web", "My_App (v2)": "my-app-v2", "日本": "pod", strings.Repeat("a", 53) + "-long": strings.Repeat("a", 53),
	} {
		equal(t, group, defaultHostname(group, allocID), want+"-0a1b2c3d")
	}
}
