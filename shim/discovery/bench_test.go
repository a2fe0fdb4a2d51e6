package discovery_test

import (
	"fmt"
	"io"
	"net"
	"testing"

	"github.com/miekg/dns"

	"podns/netns"
	"podns/shim/api"
	"podns/shim/discovery"
	"podns/test/testenv"
)

func BenchmarkStart(b *testing.B) {
	for b.Loop() {
		b.StopTimer()
		config := api.Discovery{NetNS: testenv.NetNS(b), DNS: true, Namespace: "default"}
		b.StartTimer()
		p, err := discovery.Start(config, nil)
		b.StopTimer()
		testenv.Must(b, err)
		p.Close()
		b.StartTimer()
	}
}

// BenchmarkCachedAnswer gives the latency with one query in flight, and the rate with 32.
func BenchmarkCachedAnswer(b *testing.B) {
	const name = "web.default.service.nomad"
	agent, socket := newNode(b)
	agent.set("default", "web", "10.0.0.1:80")
	p := startPod(b, socket, api.Discovery{})
	daemon(b, "nsenter", "--net="+p.config.NetNS, "dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--no-resolv",
		"--no-hosts", "--bind-interfaces", "--listen-address=127.0.0.1", "--host-record="+name+",10.0.0.1")
	query, err := new(dns.Msg).SetQuestion(name+".", dns.TypeA).Pack()
	testenv.Must(b, err)
	for _, inFlight := range []int{1, 32} {
		for _, server := range [][2]string{{"podns", resolverAddr}, {"dnsmasq", "127.0.0.1:53"}} {
			testenv.Eventually(b, func() error { return p.answers("udp", server[1], name, dns.TypeA, "NOERROR 10.0.0.1") })
			b.Run(fmt.Sprint(inFlight, "/", server[0]), func(b *testing.B) {
				conn, err := p.dial("udp", server[1])
				testenv.Must(b, err)
				defer conn.Close()
				buf, sent := make([]byte, 512), 0
				for received := 0; b.Loop(); received++ {
					for ; sent < received+inFlight && err == nil; sent++ {
						_, err = conn.Write(query)
					}
					if err == nil {
						_, err = conn.Read(buf)
					}
					if err != nil {
						b.Fatal(err)
					}
				}
				b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "queries/s")
			})
		}
	}
}

func BenchmarkUpstream(b *testing.B) {
	agent, socket := newNode(b)
	p := startPod(b, socket, api.Discovery{Upstreams: []api.Upstream{{Service: "sink", Port: 7001}}})
	sink := p.serveTCP(b, func(conn net.Conn) {
		fmt.Fprint(conn, "!")
		if _, err := conn.Read(make([]byte, 1)); err == nil {
			_, _ = io.CopyBuffer(struct{ io.Writer }{io.Discard}, struct{ io.Reader }{conn}, make([]byte, 1<<18))
		}
	})
	agent.set("default", "sink", sink)
	daemon(b, "nsenter", "--net="+p.config.NetNS, "haproxy", "-db", "-f", tempFile(b, "haproxy.cfg", `global
		maxconn 1000
	listen sink
		bind 127.0.0.1:7002
		option splice-request
		option splice-response
		timeout connect 5s
		timeout client 1m
		timeout server 1m
		server sink `+sink+"\n"))
	greet := func(conn net.Conn, err error) error {
		if err != nil {
			return err
		}
		defer conn.Close()
		_, err = conn.Read(make([]byte, 1))
		return err
	}
	for _, proxy := range [][2]string{{"podns", "127.0.0.1:7001"}, {"haproxy", "127.0.0.1:7002"}} {
		testenv.Eventually(b, func() error { return greet(p.dial("tcp", proxy[1])) })
		b.Run("stream/"+proxy[0], func(b *testing.B) {
			conn, err := p.dial("tcp", proxy[1])
			testenv.Must(b, err)
			defer conn.Close()
			chunk := make([]byte, 1<<18)
			b.SetBytes(int64(len(chunk)))
			for b.Loop() {
				_, err := conn.Write(chunk)
				testenv.Must(b, err)
			}
		})
		b.Run("connect/"+proxy[0], func(b *testing.B) {
			testenv.Must(b, netns.Do(p.config.NetNS, func() (err error) {
				for i := 0; i < b.N && err == nil; i++ {
					err = greet(net.Dial("tcp", proxy[1]))
				}
				return err
			}))
		})
	}
}
