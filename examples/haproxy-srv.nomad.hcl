# HAProxy balances over the service "api" of two Nomad namespaces, default and billing.
# It follows their SRV records, so its configuration is fixed and it never reloads.
#
# The node needs haproxy, and in the plugin's config:
#
#   allow {
#     namespaces = ["default"]
#     lookups    = ["billing"]
#   }
job "haproxy-srv" {
  group "ingress" {
    network {
      mode = "bridge"
      port "http" { to = 80 }
    }

    task "haproxy" {
      driver = "podns"

      config {
        command = "/usr/sbin/haproxy"
        args    = ["-db", "-f", "/local/haproxy.cfg"]
      }

      # Plain text: the block only puts the file in place.
      template {
        destination = "local/haproxy.cfg"
        data        = <<-EOF
          global
            maxconn 256

          defaults
            mode http
            timeout connect 5s
            timeout client 30s
            timeout server 30s

          resolvers pod
            parse-resolv-conf
            accepted_payload_size 16384

          listen api
            bind :80
            balance roundrobin
            server-template own     10 _api._tcp.default.service.nomad resolvers pod init-addr none
            server-template billing 10 _api._tcp.billing.service.nomad resolvers pod init-addr none
        EOF
      }

      resources {
        cpu    = 50
        memory = 64
      }
    }
  }
}
