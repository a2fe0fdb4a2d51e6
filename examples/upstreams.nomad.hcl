# A client that finds Redis at 127.0.0.1:6379, whichever node and dynamic port Redis
# has. When Redis moves, the client follows with no template and no restart.
#
# The nodes need redis-server and redis-cli.
job "upstreams" {
  group "client" {
    network {
      mode = "bridge"
    }

    meta {
      podns_upstreams = "cache:6379"
    }

    task "count" {
      driver = "podns"

      config {
        command = "/bin/sh"
        args    = ["-c", "while sleep 1; do redis-cli incr visits; done"]
      }

      resources {
        cpu    = 50
        memory = 32
      }
    }
  }

  group "cache" {
    network {
      mode = "bridge"
      port "redis" {}
    }

    service {
      name     = "cache"
      provider = "nomad"
      port     = "redis"
    }

    task "redis" {
      driver = "podns"

      config {
        command = "redis-server"
        args    = ["--port", "${NOMAD_PORT_redis}", "--protected-mode", "no", "--save", ""]
      }

      resources {
        cpu    = 100
        memory = 64
      }
    }
  }
}
