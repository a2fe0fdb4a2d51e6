# A group that mixes drivers: nginx runs from an image under podns, and a task of another
# driver reaches it over loopback. A job can so move to podns one task at a time.
#
# The other task shares only the network and /alloc. It needs curl on the node.
variable "nginx_image" { default = "nginx:1.29" }

job "mixed-drivers" {
  group "web" {
    network {
      mode = "bridge"
    }

    task "nginx" {
      driver = "podns"

      config {
        image   = var.nginx_image
        volumes = ["local/nginx.conf:/etc/nginx/nginx.conf:ro"]
      }

      template {
        destination = "local/nginx.conf"
        data        = <<-EOF
          events {}
          http {
            access_log /dev/stdout;
            server {
              listen 127.0.0.1:8080;
              return 200 "Hello from podns.\n";
            }
          }
        EOF
      }

      resources {
        cpu    = 100
        memory = 64
      }
    }

    task "check" {
      driver = "raw_exec"

      lifecycle {
        hook = "poststart"
      }

      config {
        command = "curl"
        args    = ["--silent", "--retry", "30", "--retry-delay", "1", "--retry-connrefused", "http://127.0.0.1:8080/"]
      }

      resources {
        cpu    = 20
        memory = 32
      }
    }
  }
}
