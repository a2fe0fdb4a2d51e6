//go:build e2e

package host

import (
	"testing"

	"podns/test/cluster"
)

// waitConnected waits until the neighbour reaches the pod's port, and the pod the neighbour.
func waitConnected(t *testing.T, pod *cluster.Alloc) {
	t.Helper()
	waitSh(t, "ip netns exec lan curl -sSfm 5 http://"+pod.Addr(t, "http"))
	waitSh(t, "nsenter --net --target $(pgrep -x podns-pause) curl -sSfm 5 "+neighbour)
}

// ourLinks lists the bridge and the pod's veth.
const ourLinks = "podns0 $(ls /sys/class/net/podns0/brif/)"

// A bridge that is not podns's shows that a manager would have taken ours.
func addOtherBridge(t *testing.T) {
	t.Helper()
	sh(t, "ip link add other0 up type bridge; ip address add 192.0.2.1/24 dev other0")
	t.Cleanup(func() { sh(t, "ip link delete other0") })
}

func startUnit(t *testing.T, name string) {
	t.Helper()
	sh(t, "systemctl start "+name+".service")
	t.Cleanup(func() { sh(t, "systemctl stop '"+name+".*'") })
}

func testNetworkdIsSurvivedAndThenKeptAway(t *testing.T, pod *cluster.Alloc) {
	sh(t, "rm /etc/systemd/network/00-podns.network /usr/lib/systemd/network/00-podns.network")
	pod.Node.WriteFile(t, "/run/systemd/network/50-all.network", "[Match]\nName=!eth0 lo\n[Network]\nDHCP=yes\n")
	addOtherBridge(t)
	startUnit(t, "systemd-networkd")
	waitSh(t, "! ip address show other0 | grep 192.0.2.1")
	waitSh(t, "networkctl list podns0 | grep configuring")
	waitConnected(t, pod)

	sh(t, "podns install")
	waitSh(t, "test $(networkctl list "+ourLinks+" | grep -c ' unmanaged') = 2")
	waitConnected(t, pod)
}

func testNetworkManagerLeavesOurLinksAlone(t *testing.T, pod *cluster.Alloc) {
	pod.Node.WriteFile(t, "/run/NetworkManager/conf.d/lan.conf", "[device-lan]\nmatch-device=interface-name:eth0\nmanaged=0\n")
	addOtherBridge(t)
	startUnit(t, "NetworkManager")
	const states = "nmcli --terse --fields device,state device"
	waitSh(t, states+" | grep ^other0:connected")
	sh(t, "for link in "+ourLinks+"; do "+states+" | grep -x $link:unmanaged; done")
	waitConnected(t, pod)
}

func testFlushedBridgeIsRepaired(t *testing.T, pod *cluster.Alloc) {
	sh(t, "ip link set $(ls /sys/class/net/podns0/brif/) nomaster; ip address flush dev podns0")
	waitConnected(t, pod)
}

func testFirewalldLetsPodsThrough(t *testing.T, pod *cluster.Alloc) {
	startUnit(t, "firewalld")
	waitSh(t, "nft list chain inet firewalld filter_FORWARD | grep reject")
	waitConnected(t, pod)
	sh(t, "firewall-cmd --reload")
	waitConnected(t, pod)
}
