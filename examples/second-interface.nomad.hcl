# A pod on Nomad's bridge and on the node's LAN at once. It answers on its published
# port, and on port 80 of its own LAN address, which the page and a task event give.
#
# The node needs busybox, net.d/lan.conflist in /etc/podns/net.d, and in the plugin's config:
#
#   cni {
#     vars {
#       lan_link   = "eth0"
#       lan_subnet = "10.22.3.0/24"
#     }
#   }
#   allow { networks = ["lan"] }
job "second-interface" {
  group "app" {
    network {
      mode = "bridge"
      port "http" { to = 80 }
    }

    meta {
      podns_networks = "lan@lan0"
    }

    task "web" {
      driver = "podns"

      config {
        command = "/bin/sh"
        args    = ["-c", "echo $PODNS_IP_lan0 >/local/index.html && exec busybox httpd -f -h /local"]
      }

      resources {
        cpu    = 50
        memory = 32
      }
    }
  }
}
