# Envoy as a sidecar with no control plane. It takes requests on the group's port, and
# passes them to a workload that listens on loopback only.
variable "envoy_image" { default = "envoyproxy/envoy:v1.35.0" }
variable "busybox_image" { default = "busybox:1.37" }

job "envoy" {
  group "app" {
    network {
      mode = "bridge"
      port "http" { to = 10000 }
    }

    task "web" {
      driver = "podns"

      config {
        image   = var.busybox_image
        command = "httpd"
        args    = ["-f", "-p", "127.0.0.1:8080", "-h", "/local"]
        init    = true
      }

      template {
        destination = "local/index.html"
        data        = "Hello from the workload.\n"
      }

      resources {
        cpu    = 20
        memory = 16
      }
    }

    task "envoy" {
      driver = "podns"

      lifecycle {
        hook    = "prestart"
        sidecar = true
      }

      config {
        image = var.envoy_image
        args  = ["-c", "/local/envoy.json", "--concurrency", "1", "--disable-hot-restart"]
      }

      template {
        destination = "local/envoy.json"
        data        = <<-EOF
          {
            "static_resources": {
              "listeners": [{
                "name": "ingress",
                "address": {"socket_address": {"address": "0.0.0.0", "port_value": {{ env "NOMAD_PORT_http" }}}},
                "filter_chains": [{"filters": [{
                  "name": "envoy.filters.network.http_connection_manager",
                  "typed_config": {
                    "@type": "type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager",
                    "stat_prefix": "ingress",
                    "route_config": {"virtual_hosts": [{
                      "name": "all",
                      "domains": ["*"],
                      "routes": [{"match": {"prefix": "/"}, "route": {"cluster": "workload"}}]
                    }]},
                    "http_filters": [{
                      "name": "envoy.filters.http.router",
                      "typed_config": {"@type": "type.googleapis.com/envoy.extensions.filters.http.router.v3.Router"}
                    }]
                  }
                }]}]
              }],
              "clusters": [{
                "name": "workload",
                "type": "STATIC",
                "connect_timeout": "1s",
                "load_assignment": {
                  "cluster_name": "workload",
                  "endpoints": [{"lb_endpoints": [{"endpoint": {
                    "address": {"socket_address": {"address": "127.0.0.1", "port_value": 8080}}
                  }}]}]
                }
              }]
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
}
