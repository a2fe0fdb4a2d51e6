package cni

import (
	"encoding/binary"
	"encoding/json"
	"strings"
	"testing"
	"unicode/utf16"
	"unicode/utf8"

	"podns/test/testenv"
)

const sample = `{
  "cniVersion": "1.0.0",
  "name": "lan",
  "plugins": [{"type": "macvlan", "master": "${link}", "mtu": ${mtu}, "dns": ${dns}}]
}
`

func sampleVars() map[string]string {
	return map[string]string{"link": `e"th\0`, "mtu": "1400", "dns": "{\n\"domain\": \"é\"}"}
}

func utf16Text(order binary.AppendByteOrder, text string) string {
	var data []byte
	for _, unit := range utf16.Encode([]rune("\ufeff" + text)) {
		data = order.AppendUint16(data, unit)
	}
	return string(data)
}

func goodFiles() map[string]string {
	return map[string]string{
		"plain":           sample,
		"byte-order mark": "\ufeff" + sample,
		"CRLF":            strings.ReplaceAll(sample, "\n", "\r\n"),
		"UTF-16LE":        utf16Text(binary.LittleEndian, sample),
		"UTF-16BE":        utf16Text(binary.BigEndian, sample),
		"spaced variable": strings.Replace(sample, "${mtu}", "${ mtu }", 1),
		"list of versions": strings.Replace(sample, `"cniVersion": "1.0.0"`,
			`"cniVersions": ["0.4.0", "1.0.0", "9.0.0"]`, 1),
	}
}

func TestFilesAsEditorsSaveThem(t *testing.T) {
	const want = `{"dns":{"domain":"é"},"master":"e\"th\\0","mtu":1400,"type":"macvlan"}`
	for kind, text := range goodFiles() {
		name, list, err := parse([]byte(text), sampleVars())
		if err != nil {
			t.Errorf("%s: %v", kind, err)
		} else if got := string(list.Plugins[0].Bytes); name != "lan" || list.CNIVersion != "1.0.0" || got != want {
			t.Errorf("%s: got network %q, version %s, plugin %s", kind, name, list.CNIVersion, got)
		}
	}
}

var badFiles = []struct{ old, new, name, want string }{
	{"${link}", "${lnik}", "lan", `line 4: unknown variable "lnik"`},
	{"${link}", "${link", "lan", `line 4: "${" has no closing`},
	{"]\n", "],\n", "lan", "line 5: not valid JSON"},
	{"{\n", "{\n// a comment\n", "", "line 2: not valid JSON"},
	{`"1.0.0"`, "1.0", "lan", `line 2: "cniVersion" cannot be a JSON number`},
	{"1.0.0", "0.2.0", "lan", `"cniVersion" is "0.2.0"`},
	{`"lan"`, `"../lan"`, "../lan", `"name" is "../lan"`},
	{`"name"`, `"title"`, "", "no name"},
	{`"plugins"`, `"plugin"`, "lan", "no plugins"},
	{`"type"`, `"kind"`, "lan", "missing 'type'"},
	{sample, "[]", "", "one JSON object"},
	{sample, "", "", "line 1: not valid JSON"},
}

func TestBadFilesNameTheLineAndTheNetwork(t *testing.T) {
	for _, c := range badFiles {
		name, _, err := parse([]byte(strings.Replace(sample, c.old, c.new, 1)), sampleVars())
		wantError(t, err, c.want)
		if name != c.name {
			t.Errorf("%s: blamed on network %q, want %q", c.want, name, c.name)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, text := range goodFiles() {
		f.Add([]byte(text))
	}
	for _, c := range badFiles {
		f.Add([]byte(strings.Replace(sample, c.old, c.new, 1)))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		name, list, err := parse(data, sampleVars())
		if err != nil {
			return
		}
		steps, err := newSteps(Config{}, Pod{}, list, Primary)
		if err != nil || len(steps) == 0 || name == "" {
			t.Fatalf("accepted network %q, which gives steps %v, %v", name, steps, err)
		}
	})
}

// No value can break out of the string that it is put in.
func FuzzExpand(f *testing.F) {
	for _, value := range []string{"", `", "type": "other`, `\`, "${v}", "a\nb"} {
		f.Add(value)
	}
	f.Fuzz(func(t *testing.T, value string) {
		data, err := expand([]byte(`"\"${v}"`), map[string]string{"v": value})
		testenv.Must(t, err)
		var got string
		testenv.Must(t, json.Unmarshal(data, &got))
		if utf8.ValidString(value) && got != `"`+value {
			t.Fatalf("got %q, want %q", got, `"`+value)
		}
	})
}
