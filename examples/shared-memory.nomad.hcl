# Two programs that talk through shared memory. syslogd keeps the workload's log in a
# System V segment, and logread follows it from another task, with no file or socket between
# them. A pod shares IPC and /dev/shm by default, so the group needs no setting.
variable "busybox_image" { default = "busybox:1.37" }

job "shared-memory" {
  group "app" {
    task "writer" {
      driver = "podns"

      config {
        image   = var.busybox_image
        command = "sh"
        args    = ["-c", "syslogd -C64; while sleep 1; do logger -t writer still here; done"]
        init    = true
      }

      resources {
        cpu    = 20
        memory = 16
      }
    }

    task "reader" {
      driver = "podns"

      config {
        image   = var.busybox_image
        command = "sh"
        args    = ["-c", "until logread -f; do sleep 1; done"]
        init    = true
      }

      resources {
        cpu    = 20
        memory = 16
      }
    }
  }
}
