name                 = "podns-vm"
datacenter           = "podns-vm"
data_dir             = "/opt/nomad/data"
disable_update_check = true

advertise {
  http = "127.0.0.1"
  rpc  = "127.0.0.1"
  serf = "127.0.0.1"
}

consul {
  auto_advertise   = false
  server_auto_join = false
  client_auto_join = false
}

server {
  enabled          = true
  bootstrap_expect = 1
  heartbeat_grace  = "10m"
}

client {
  enabled           = true
  network_interface = "eth0"
  cpu_total_compute = 20000

  host_volume "data" {
    path = "/srv/volume"
  }

  options {
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean"
    "driver.denylist"      = "docker,java,qemu"
  }
}
