//go:build e2e

package oracle

import "podns/test/images"

type (
	layers  = []images.Layer
	volumes = map[string]struct{}
)

var oddImages = map[string]scene{
	"plain": {session: true, script: `
		try mknod /tmp/null c 1 3; try cat /tmp/null
		try mknod /tmp/unassigned b 4000 0; try cat /tmp/unassigned
		try mount -t tmpfs none /tmp; try unshare -U true; try hostname other; try chroot / true
		try touch /new /alloc/new /secrets/new /dev/new /dev/shm/new /etc/hosts /etc/hostname /etc/resolv.conf; try touch /alloc/logs/new
		try ping -c 1 127.0.0.1; try ip link set lo down
		ip -o link | cut -d ' ' -f 2-5 | sed 's/@if[0-9]*//'; ip -4 route | cut -d ' ' -f 1-3 | sed 's,/[0-9]*,,'
		wc -l </etc/mtab | tr -d 0-9
		cd /proc/sys; grep -rs . net kernel/msg* kernel/sem kernel/shm* fs/mqueue | grep -v 'stable_secret\|rss_key\|fastopen_key\|conntrack_count'`},
	"environment": {
		config: images.Config{Env: []string{
			"PATH=/bin", "HOME=", "HOSTNAME", "TERM=vt100", "KEPT=a=b", "REPLACED=image", "NO_VALUE", "TWICE=1", "TWICE=2", "EMPTY=", "with.dot=1", "A B=c d",
		}},
		hcl: `env { REPLACED = "job" }`,
	},
	"no-path": {config: images.Config{Env: []string{"PATH", "TERM"}, StopSignal: "SIGNOPE"}, keys: "tty = true", session: true},
	"links-for-files": {
		layers: layers{{
			"/etc/resolv.conf": {Link: "../run/stub-resolv.conf"}, "/etc/hostname": {Link: "hostname"}, "/etc/hosts": {Content: "old", Mode: 0o600, UID: 7},
			"/etc/mtab": {Link: "../proc/self/mounts"}, "/alloc": {Link: "/srv/alloc"}, "/secrets": {Dir: true, Mode: 0o700},
		}},
	},
	"links-for-directories": {
		layers: layers{{"/real": {Dir: true}, "/etc": {Link: "nowhere"}, "/dev": {Link: "/tmp"}, "/proc": {Link: "/real"}, "/sys": {Link: "/nowhere"}}},
		script: "ls /real /tmp",
	},
	"files-for-directories": {layers: layers{{"/etc": {}, "/dev": {}, "/proc": {}, "/sys": {}}}},
	"no-etc":                {layers: layers{{"/.wh.etc": {}}}, config: images.Config{User: "4242"}},
	"linked-etc": {
		layers: layers{{"/real/passwd": {Content: "app:x:7:7::/linked:\n"}, "/etc": {Link: "real"}}},
		config: images.Config{User: "app"}, starts: underPodns, want: []string{"environment: HOME=/linked"},
	},
	"file-at-alloc": {layers: layers{{"/alloc": {}}}, starts: underNeither},
	"modes": {
		layers: layers{
			{
				"/": {Dir: true, Mode: 0o750, UID: 5, GID: 6}, "/etc": {Dir: true, Mode: 0o2751, UID: 5, GID: 6}, "/etc/mtab": {Content: "stale"},
				"/m/setuid": {Mode: 0o6755, UID: 1, GID: 2}, "/m/sticky": {Dir: true, Mode: 0o3770, UID: 70000}, "/m/link": {Link: "setuid", UID: 9},
				"/m/private": {Dir: true, Mode: 0o700, UID: 3}, "/m/gone": {}, "/m/opaque/old": {}, "/m/was-dir/old": {}, "/m/was-file": {},
				"/dev/extra": {}, "/proc/extra": {},
			},
			{"/m/private/implied/new": {}, "/m/.wh.gone": {}, "/m/opaque/.wh..wh..opq": {}, "/m/opaque/new": {}, "/m/was-dir": {}, "/m/was-file/new": {}},
		},
		script: "list / /etc $(find /m); try mv /m/opaque /m/moved; try ln /m/setuid /m/hard",
	},
	"volumes": {
		layers: layers{{
			"/empty": {Dir: true, UID: 65534, Mode: 0o2700}, "/full": {Dir: true, UID: 65534, Mode: 0o750}, "/full/seed": {UID: 65534}, "/full/inner/seed": {},
			"/var/run": {Link: "/run"}, "/run/seed": {}, "/covered/seed": {},
		}},
		config: images.Config{User: "nobody", WorkingDir: "/full/made/here", Volumes: volumes{
			"/empty": {}, "/full": {}, "/full/inner": {}, "/var/run": {}, "/absent/deep": {}, "/covered/": {}, "relative": {}, "/local/inside": {},
		}},
		keys:   "readonly_rootfs = true\n" + `volumes = ["../alloc/data:/covered"]`,
		script: "try touch /empty/x /full/x; try touch /absent/deep/x; try touch /tmp/x; list $(find /empty /full /run /absent /covered /local/inside)",
	},
	"volume-at-a-file":        {layers: layers{{"/file": {}}}, config: images.Config{Volumes: volumes{"/file": {}}}, starts: underNeither},
	"volume-at-etc":           {config: images.Config{Volumes: volumes{"/etc": {}}}},
	"volume-at-system-mounts": {config: images.Config{Volumes: volumes{"/dev/shm": {}, "/sys/fs/cgroup": {}}}},
	"workdir-missing":         {config: images.Config{WorkingDir: "/srv/../opt/app/", User: "nobody"}, script: "list /opt"},
	"workdir-behind-link":     {layers: layers{{"/app": {Link: "/srv/releases/1"}}}, config: images.Config{WorkingDir: "/app"}},
	"workdir-closed":          {config: images.Config{WorkingDir: "/root", User: "nobody"}},
	"workdir-in-a-mount":      {user: "nobody", keys: `work_dir = "/local/made/here"`},
	"workdir-is-a-file":       {config: images.Config{WorkingDir: "/probe"}, starts: underNeither},
	"tolerated": {
		layers: layers{{"/etc/hosts/inside": {}, "/tmp/run": {Link: "/probe"}}},
		config: images.Config{WorkingDir: "tmp", Env: []string{"=value", "PATH=:/bin"}, Volumes: volumes{"/": {}}, Cmd: []string{"run"}},
		keys:   `volumes = ["local:/data", "/opt/host/dir:/data", "/opt/host/file:/etc/mtab"]`, starts: underPodns,
	},
	"workdir-at-a-tmpfs": {keys: `work_dir = "/work"` + "\n" + `mounts = [{ type = "tmpfs", target = "/work" }]`},
	"moved-secrets":      {hcl: `env { NOMAD_SECRETS_DIR = "/moved" }`},
	"command-relative": {
		layers: layers{{"/app/run": {Link: "/probe"}}},
		config: images.Config{WorkingDir: "/app", Entrypoint: []string{"./run", "a b"}, Cmd: []string{"dropped"}}, keys: `args = ["", "c"]`,
	},
	"command-on-path": {
		layers: layers{{"/a/run": {Content: "no program"}, "/b/run": {Dir: true}, "/c/run": {Link: "/probe"}}},
		config: images.Config{Env: []string{"PATH=/a:/b:/probe:/c"}, Entrypoint: []string{"dropped"}, Cmd: []string{"dropped"}}, keys: `entrypoint = ["run"]`,
	},
	"entrypoint-cleared": {config: images.Config{Entrypoint: []string{"dropped"}}, keys: "entrypoint = [\"\"]\ncommand = \"/probe\""},
	"entrypoint-empty":   {config: images.Config{Entrypoint: []string{"/bin/sh"}, Cmd: []string{"/probe"}}, keys: "entrypoint = []"},
	"no-shebang":         {layers: layers{{"/run": {Content: "/probe\n", Mode: 0o755}}}, config: images.Config{Cmd: []string{"/run"}}, starts: underNeither},
}

var accounts = images.Layer{
	"/etc/passwd": {Content: "# a comment\n\nroot:x:0:0::/root:/bin/sh\napp:x:1000:1001::/home/app:/bin/sh\napp:x:1:1::/second:\n" +
		"toor:x:0:0::/second:\nhomeless:x:1002:1002:::\n2000:x:3000:3000::/numeric:\n"},
	"/etc/group": {Content: "root:x:0:\nwheel:x:10:root,toor\napp:x:1001:\nvideo:x:44:other,app\naudio:x:29:other\n"},
}

// bindService is what "setcap cap_net_bind_service=ep" writes.
const bindService = "\x01\x00\x00\x02\x00\x04\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"

func users(r rig) map[string]scene {
	shell := r.base["/bin/busybox"]
	capable, closed := shell, shell
	capable.Xattrs, closed.Mode = map[string]string{"security.capability": bindService}, 0o744
	shells := layers{{"/capable/sh": capable, "/closed/sh": closed}}
	as := func(shell string) images.Config {
		return images.Config{User: "1000", Entrypoint: []string{shell, "/probe"}}
	}
	const confined = `security_opt = ["no-new-privileges"]
		cap_drop = ["all"]
		cap_add = ["net_bind_service"]
	`
	return map[string]scene{
		"root":                       {layers: layers{accounts}, user: "toor"},
		"by-name":                    {layers: layers{accounts}, config: images.Config{User: "app"}, session: true, script: "try sh -c 'echo >/dev/stdout'; try ping -c 1 127.0.0.1"},
		"with-group":                 {layers: layers{accounts}, config: images.Config{User: "app:audio"}},
		"overridden":                 {layers: layers{accounts}, config: images.Config{User: "ghost"}, user: "1000", keys: `group_add = ["audio", "77", "video"]`},
		"homeless":                   {layers: layers{accounts}, user: "homeless:"},
		"only-group":                 {layers: layers{accounts}, config: images.Config{User: ":44"}},
		"numeric-name":               {layers: layers{accounts}, user: "2000"},
		"largest":                    {user: "2147483647:2147483647"},
		"too-large":                  {user: "2147483648", starts: underNeither},
		"unknown":                    {user: "daemon", starts: underNeither},
		"unknown-group":              {keys: `group_add = ["ghosts"]`, starts: underNeither},
		"passwd-mounted":             {user: "1000", keys: `volumes = ["local/passwd:/etc/passwd", "local/group:/etc/group"]`, hcl: template("passwd", "app:x:1000:1001::/mounted:\n") + template("group", "video:x:44:app\n")},
		"name-mounted":               {user: "app", keys: `volumes = ["local/passwd:/etc/passwd"]`, hcl: template("passwd", "app:x:1000:1001::/mounted:\n"), starts: underNeither},
		"passwd-is-a-directory":      {layers: layers{{"/etc/passwd": {Dir: true}}}, starts: underNeither},
		"file-capability":            {layers: shells, config: as("/capable/sh"), keys: confined, want: []string{"process: CapEff: 0000000000000400"}},
		"file-capability-under-init": {layers: shells, config: as("/capable/sh"), keys: confined + "init = true", script: "grep ^Cap /proc/1/status"},
		"file-capability-dropped":    {layers: shells, config: as("/capable/sh"), keys: `cap_drop = ["all"]`, starts: underNeither},
		"command-of-roots":           {layers: shells, config: as("/closed/sh"), starts: underNeither},
	}
}

func template(name, text string) string {
	return "template {\ndestination = \"local/" + name + "\"\ndata = <<EOF\n" + text + "EOF\n}\n"
}

var taskKeys = map[string]scene{
	"names": {keys: `
		hostname = "queue1.example.test"
		extra_hosts = ["db:192.0.2.1", "a b:192.0.2.2", "six:2001:db8::1", "gateway:host-gateway"]
		dns_servers = ["198.18.0.1"]
		dns_search_domains = ["example.test"]
		dns_options = ["ndots:2"]`,
	},
	"limits": {
		keys: `
			ulimit {
				nofile = "512:2048"
				core = "-1"
				nproc = "3000:4000"
				memlock = "65536"
			}
			sysctl = { "net/core/somaxconn" = "77", "kernel.shmmax" = "4096000", "fs.mqueue.msg_max" = "20", "net.ipv4.ip_unprivileged_port_start" = "80", "kernel.domainname" = "nis" }
			pids_limit = 100
			shm_size = 134217728
			oom_score_adj = 300
			cpu_hard_limit = true
			cpu_cfs_period = 50000`,
		hcl: "resources {\ncpu = 50000\nmemory = 64\nmemory_max = 128\n}", session: true,
		script: "cd /proc/sys; grep . net/core/somaxconn kernel/shmmax fs/mqueue/msg_max",
		want:   []string{"rlimits: Max open files 512 2048 files"},
	},
	"mounts": {
		layers: layers{{"/scratch": {Dir: true, Mode: 0o750, UID: 7}, "/link": {Link: "/mnt/target"}}},
		keys: `
			volumes = ["/opt/host/file:/etc/new/file:ro", "/opt/host/dir:/link", "local/absent:/made", "/opt/host/dir:/slave:rslave", "local:/outer", "/opt/host/file:/outer/inner", "/opt/host/file:/etc/hostname"]
			mounts = [
				{ type = "tmpfs", target = "/scratch" },
				{ type = "tmpfs", target = "/sized", tmpfs_options = { size = 100000, mode = 448 } },
				{ type = "tmpfs", target = "/sealed", readonly = true },
				{ type = "bind", target = "/bound/", source = "/opt/host/dir", readonly = true },
				{ type = "volume", target = "/root" },
			]
			devices = [{ host_path = "/dev/loop-control", container_path = "/dev/renamed", cgroup_permissions = "r" }, { host_path = "/dev/net" }]`,
		group:  "volume \"v\" {\ntype = \"host\"\nsource = \"shared\"\n}",
		hcl:    "volume_mount {\nvolume = \"v\"\ndestination = \"/volume\"\nread_only = true\n}",
		script: "list /local/absent /local/inner /etc/new/* /mnt/*; nodes /dev/net/*; df -k /sized; try sh -c ': >/dev/renamed'; grep -E ' /(slave|bound) ' /proc/self/mountinfo | grep -c master",
	},
	"bind-of-nothing": {keys: `mounts = [{ type = "bind", source = "/opt/host/nothing", target = "/data" }]`, starts: underNeither},
	"terminal":        {user: "nobody", keys: "tty = true\ninteractive = true"},
	"init":            {keys: "init = true\ninteractive = true\nipc_mode = \"none\"\ncgroupns = \"private\""},
	"capabilities":    {keys: "cap_add = [\"net_admin\", \"SYS_ADMIN\"]\ncap_drop = [\"chown\"]", script: "try mount -t tmpfs none /tmp; try unshare -U true; try ip link set lo down"},
	// Not as root, which 20.10 cannot start on a machine that lacks one of its capabilities.
	"privileged":       {user: "nobody", keys: "privileged = true\nreadonly_rootfs = true\ncgroupns = \"private\""},
	"unconfined":       {keys: `security_opt = ["seccomp=unconfined", "apparmor=unconfined"]` + "\nipc_mode = \"private\"\nshm_size = 1048576"},
	"no-network":       {keys: "network_mode = \"none\"\ncgroupns = \"host\"", script: "ip -o link | cut -d ' ' -f 2-5"},
	"hosts-namespaces": {keys: "network_mode = \"host\"\npid_mode = \"host\"\nipc_mode = \"host\"\nuts_mode = \"host\"\ninit = true"},
	"hosts-network": {
		keys:   "network_mode = \"host\"\nhostname = \"own.example.test\"\nextra_hosts = [\"known:192.0.2.1\"]",
		script: "grep -m 1 -w known /etc/hosts",
	},
	"ports": {group: "network {\nport \"http\" { to = 80 }\n}", keys: `ports = ["http"]`},
	"bridge": {
		group: "network {\nmode = \"bridge\"\nport \"http\" { to = 80 }\ndns { servers = [\"198.18.0.1\"] }\n}",
		keys:  `extra_hosts = ["db:192.0.2.1"]`,
	},
}
