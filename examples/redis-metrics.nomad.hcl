# Redis, and a sidecar that reports its CPU time and memory to Prometheus from /proc.
# Sharing pids shows the sidecar those statistics, but not Redis's memory or environment.
variable "redis_image" { default = "redis:8" }
variable "exporter_image" { default = "ncabatoff/process-exporter:0.8.7" }

job "redis-metrics" {
  group "cache" {
    network {
      mode = "bridge"
      port "metrics" { to = 9256 }
    }

    meta {
      podns_share = "pid"
    }

    task "redis" {
      driver = "podns"

      config {
        image = var.redis_image
        args  = ["redis-server", "--bind", "127.0.0.1", "--save", ""]
      }

      resources {
        cpu    = 100
        memory = 128
      }
    }

    task "metrics" {
      driver = "podns"
      user   = "65534:65534"

      lifecycle {
        hook    = "poststart"
        sidecar = true
      }

      config {
        image           = var.exporter_image
        args            = ["-procnames", "redis-server", "-gather-smaps=false"]
        readonly_rootfs = true
        cap_drop        = ["all"]
      }

      resources {
        cpu    = 50
        memory = 64
      }
    }
  }
}
