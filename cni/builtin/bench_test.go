package builtin

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"podns/test/testenv"
)

// Each benchmark adds and then deletes bursts of pods with one port, one at a time
// as Nomad does, beside a number of others. It reports the medians.

func BenchmarkPlugin(b *testing.B) {
	call := func(verb string) func(id, ns string, port uint16) error {
		return func(id, ns string, port uint16) error {
			_, err := plugin(verb, id, ns, nomadPorts(int(port)))
			return err
		}
	}
	benchmark(b, call("ADD"), call("DEL"))
}

// BenchmarkPluginFloor is what starting the program costs.
func BenchmarkPluginFloor(b *testing.B) {
	for b.Loop() {
		mustPlugin(b, "VERSION", "", "", "")
	}
}

func BenchmarkLibrary(b *testing.B) {
	benchmark(b, libraryAdd, func(id, _ string, _ uint16) error { return New(Defaults()).Del(id) })
}

func libraryAdd(id, ns string, port uint16) error {
	_, err := New(Defaults()).Add(Attachment{ID: id, NetNS: ns, Ports: both(port, 80)})
	return err
}

func benchmark(b *testing.B, add, del func(id, ns string, port uint16) error) {
	const burst = 25
	for _, others := range []uint16{1, 500} {
		b.Run(fmt.Sprintf("beside=%d", others), func(b *testing.B) {
			freshHost(b)
			for i := range others {
				testenv.Must(b, libraryAdd(fmt.Sprint("other", i), testenv.NetNS(b), 10000+i))
			}
			times := map[string][]time.Duration{}
			for b.Loop() {
				var namespaces [burst]string
				for i := range namespaces {
					namespaces[i] = testenv.NetNS(b)
				}
				each := func(unit string, op func(id, ns string, port uint16) error) {
					for i, ns := range namespaces {
						start := time.Now()
						testenv.Must(b, op(fmt.Sprint("pod", i), ns, uint16(20000+i)))
						times[unit] = append(times[unit], time.Since(start))
					}
				}
				each("ms/add", add)
				each("ms/del", del)
			}
			b.ReportMetric(0, "ns/op")
			for unit, list := range times {
				slices.Sort(list)
				b.ReportMetric(list[len(list)/2].Seconds()*1000, unit)
			}
		})
	}
}
