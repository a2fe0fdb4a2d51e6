# Prometheus scrapes every service tagged "metrics" in two Nomad namespaces, default
# and billing. It reads them from the catalog file, so it needs no Nomad token.
#
# The node needs prometheus, and in the plugin's config:
#
#   allow {
#     namespaces = ["default"]
#     lookups    = ["billing"]
#   }
job "prometheus" {
  group "monitoring" {
    network {
      mode = "bridge"
      port "http" { to = 9090 }
    }

    meta {
      podns_catalog = "default, billing"
    }

    task "prometheus" {
      driver = "podns"

      config {
        command = "prometheus"
        args    = ["--config.file=/local/prometheus.yml", "--storage.tsdb.path=/alloc/data"]
      }

      template {
        destination = "local/prometheus.yml"
        data        = <<-EOF
          scrape_configs:
            - job_name: nomad
              scrape_interval: 5s
              file_sd_configs:
                - files: [/alloc/podns/services.json]
              relabel_configs:
                - source_labels: [tags]
                  regex: .*,metrics,.*
                  action: keep
        EOF
      }

      resources {
        cpu    = 200
        memory = 256
      }
    }
  }
}
