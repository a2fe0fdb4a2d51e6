package none

import "testing"

func BenchmarkOnly(*testing.B) {}
