package schema

import "testing"

func TestOnlyAMisspellingGetsASuggestion(t *testing.T) {
	keys := []string{"gc_delay", "auth_config", "auth_helper", "insecure_registries", "mirrors", "max_size", "args"}
	for word, want := range map[string]string{
		"insecure_registry": "insecure_registries", "Insecure-Registries": "insecure_registries", "insecure": "insecure_registries",
		"mirror": "mirrors", "irrors": "mirrors", "agrs": "args", "gc_delay_seconds": "gc_delay",
		"registries": "", "allowed_registries": "", "secure_registries": "", "internal_registries": "", "in": "", "": "",
	} {
		if got, ok := Nearest(word, keys); got != want || ok != (want != "") {
			t.Errorf("%q suggests %q, want %q", word, got, want)
		}
	}
}
