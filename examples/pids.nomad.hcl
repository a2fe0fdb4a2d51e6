# Tasks that share pids: one prints the processes that it sees, its sibling's among them.
# The node needs Landlock for the wall between them.
job "pids" {
  group "pod" {
    meta { podns_share = "all" }

    task "sleeper" {
      driver = "podns"
      config {
        command = "sleep"
        args    = ["3600"]
      }
    }

    task "watcher" {
      driver = "podns"
      config {
        command = "sh"
        args    = ["-c", "while sleep 1; do cat /proc/[0-9]*/comm; done"]
      }
    }
  }
}
