# Consul Connect with its Envoy sidecar under podns, for a node that has no docker.
#
# A sidecar_task with another driver discards what Nomad would inject, so this one repeats
# Nomad's own settings. The node needs a Consul agent, as for any Connect job.
variable "busybox_image" { default = "busybox:1.37" }

job "envoy-connect" {
  group "api" {
    network {
      mode = "bridge"
    }

    service {
      name = "api"
      port = "8080"

      connect {
        sidecar_service {}

        sidecar_task {
          driver         = "podns"
          shutdown_delay = "5s"

          config {
            image = "${meta.connect.sidecar_image}"
            args = [
              "-c", "${NOMAD_SECRETS_DIR}/envoy_bootstrap.json",
              "-l", "${meta.connect.log_level}",
              "--concurrency", "${meta.connect.proxy_concurrency}",
              "--disable-hot-restart",
            ]
          }

          resources {
            cpu    = 250
            memory = 128
          }

          logs {
            max_files     = 2
            max_file_size = 2
          }
        }
      }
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
  }
}
