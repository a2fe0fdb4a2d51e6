# The smallest pod: one task prints what its sibling writes to the pod's shared memory.
# It runs on every kernel that podns supports.
job "hello" {
  group "pod" {
    task "clock" {
      driver = "podns"
      config {
        command = "sh"
        args    = ["-c", "while date >/dev/shm/now; do sleep 1; done"]
      }
    }

    task "watcher" {
      driver = "podns"
      config {
        command = "sh"
        args    = ["-c", "while sleep 1; do cat /dev/shm/now; done"]
      }
    }
  }
}
