# A workload that listens on loopback only, and an HAProxy sidecar in front of it.
# The two share pids, IPC and a hostname, yet neither can read the other's secrets.
#
# Neither task has an image, so busybox and haproxy must be installed on the node.
# "make demo" runs this job.
job "sidecar" {
  group "app" {
    network {
      mode = "bridge"
      port "http" { to = 80 }
    }

    meta {
      podns_share = "all"
    }

    task "web" {
      driver = "podns"

      config {
        command = "busybox"
        args    = ["httpd", "-f", "-p", "127.0.0.1:8080", "-h", "/local"]
      }

      template {
        destination = "local/index.html"
        data        = "Hello from the workload.\n"
      }

      template {
        destination = "secrets/web.env"
        env         = true
        data        = "API_KEY=for-the-workload-only"
      }

      resources {
        cpu    = 50
        memory = 32
      }
    }

    task "proxy" {
      driver = "podns"

      lifecycle {
        hook    = "prestart"
        sidecar = true
      }

      config {
        command = "/usr/sbin/haproxy"
        args    = ["-db", "-f", "/local/haproxy.cfg"]
      }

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

          listen web
            bind :{{ env "NOMAD_PORT_http" }}
            http-response set-header Via "1.1 haproxy"
            server workload 127.0.0.1:8080
        EOF
      }

      resources {
        cpu    = 50
        memory = 64
      }
    }
  }
}
