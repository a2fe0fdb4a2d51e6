// Package host tests podns as users have it: installed from the .deb on Debian with systemd,
// beside a network manager and a firewall, and through a reboot. Its tests take over the
// machine, so they run only in the guest that "make test-vm" boots for them.
package host
