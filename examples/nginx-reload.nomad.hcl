# nginx, and a sidecar that reloads it by signal when a template changes. The two share
# pids, so nginx's pid file means the same in both. Give it something to say with:
#
#   nomad var put -force nomad/jobs/nginx-reload greeting=Hello
variable "nginx_image" { default = "nginx:1.29" }
variable "busybox_image" { default = "busybox:1.37" }

job "nginx-reload" {
  group "web" {
    network {
      port "http" { to = 80 }
    }

    meta {
      podns_share = "all"
    }

    task "nginx" {
      driver = "podns"

      config {
        image   = var.nginx_image
        ports   = ["http"]
        volumes = ["local/nginx.conf:/etc/nginx/nginx.conf:ro"]
      }

      template {
        destination = "local/nginx.conf"
        data        = <<-EOF
          pid /alloc/nginx.pid;
          events {}
          http {
            access_log /dev/stdout;
            include /alloc/site.conf;
          }
        EOF
      }

      resources {
        cpu    = 100
        memory = 64
      }
    }

    task "reloader" {
      driver = "podns"

      lifecycle {
        hook    = "prestart"
        sidecar = true
      }

      config {
        image   = var.busybox_image
        command = "sh"
        args    = ["/local/reload.sh"]
      }

      template {
        destination = "local/reload.sh"
        data        = <<-EOF
          trap 'kill -HUP $(cat /alloc/nginx.pid) && echo reloaded nginx' HUP
          mkfifo /tmp/never
          while true; do read line <>/tmp/never; done
        EOF
      }

      template {
        destination   = "${NOMAD_ALLOC_DIR}/site.conf"
        change_mode   = "signal"
        change_signal = "SIGHUP"
        splay         = "0s"
        data          = <<-EOF
          {{ with nomadVar (print "nomad/jobs/" (env "NOMAD_JOB_ID")) -}}
          server {
            listen 80;
            return 200 {{ .greeting.Value | toJSON }};
          }
          {{- end }}
        EOF
      }

      resources {
        cpu    = 20
        memory = 16
      }
    }
  }
}
