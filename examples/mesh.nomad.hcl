# A mutual-TLS mesh between two pods, with "consul connect proxy" as the sidecar of each.
# Both workloads speak plain HTTP on their own loopback. Only the proxies cross the network.
#
# The proxy of api is registered through Consul's own API, so this works with any Consul that
# has Connect enabled. The node's Consul agent must listen on the node's address.
variable "consul_image" { default = "consul:1.7.3" }
variable "busybox_image" { default = "busybox:1.37" }

job "mesh" {
  group "api" {
    network {
      mode = "bridge"
      port "mesh" { to = 21000 }
    }

    task "app" {
      driver = "podns"

      config {
        image   = var.busybox_image
        command = "httpd"
        args    = ["-f", "-p", "127.0.0.1:8080", "-h", "/local"]
        init    = true
      }

      template {
        destination = "local/index.html"
        data        = "Hello from api.\n"
      }

      resources {
        cpu    = 20
        memory = 16
      }
    }

    task "proxy" {
      driver = "podns"

      lifecycle {
        hook    = "prestart"
        sidecar = true
      }

      config {
        image      = var.consul_image
        entrypoint = ["sh", "-e", "/local/proxy.sh"]
      }

      env {
        CONSUL_HTTP_ADDR = "${attr.unique.network.ip-address}:8500"
      }

      template {
        destination = "local/proxy.sh"
        data        = <<-EOF
          consul services register /local/proxy.hcl
          exec consul connect proxy -service api -service-addr 127.0.0.1:8080 -listen :21000
        EOF
      }

      template {
        destination = "local/proxy.hcl"
        data        = <<-EOF
          service {
            id      = "api-proxy-{{ env "NOMAD_ALLOC_ID" }}"
            name    = "api-proxy"
            kind    = "connect-proxy"
            address = "{{ env "NOMAD_HOST_IP_mesh" }}"
            port    = {{ env "NOMAD_HOST_PORT_mesh" }}

            proxy {
              destination_service_name = "api"
            }

            check {
              tcp                               = "{{ env "NOMAD_HOST_ADDR_mesh" }}"
              interval                          = "1s"
              deregister_critical_service_after = "1m"
            }
          }
        EOF
      }

      resources {
        cpu    = 100
        memory = 128
      }
    }
  }

  group "web" {
    network {
      mode = "bridge"
    }

    task "app" {
      driver = "podns"

      config {
        image   = var.busybox_image
        command = "sh"
        args    = ["-c", "while sleep 1; do wget -qO- http://127.0.0.1:9000/; done"]
        init    = true
      }

      resources {
        cpu    = 20
        memory = 16
      }
    }

    task "proxy" {
      driver = "podns"

      lifecycle {
        hook    = "prestart"
        sidecar = true
      }

      config {
        image      = var.consul_image
        entrypoint = ["consul", "connect", "proxy"]
        args       = ["-service", "web", "-upstream", "api:9000"]
      }

      env {
        CONSUL_HTTP_ADDR = "${attr.unique.network.ip-address}:8500"
      }

      resources {
        cpu    = 100
        memory = 128
      }
    }
  }
}
