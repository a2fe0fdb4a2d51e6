package config

// Task is a task's config block: every key of the docker driver, with docker's type.
// Those that podns cannot honour are here so that it can say what to use instead.
type Task struct {
	Image            string `key:"image"`
	ForcePull        bool   `key:"force_pull"`
	Load             string `key:"load"`
	ImagePullTimeout string `key:"image_pull_timeout"`
	Auth             *struct {
		Username      string `key:"username"`
		Password      string `key:"password"`
		ServerAddress string `key:"server_address"`
		Email         string `key:"email"`
	} `key:"auth"`
	AuthSoftFail bool `key:"auth_soft_fail"`

	Entrypoint  []string `key:"entrypoint"`
	Command     string   `key:"command"`
	Args        []string `key:"args"`
	WorkDir     string   `key:"work_dir"`
	GroupAdd    []string `key:"group_add"`
	Init        bool     `key:"init"`
	TTY         bool     `key:"tty"`
	Interactive bool     `key:"interactive"`

	Volumes      []string `key:"volumes"`
	VolumeDriver string   `key:"volume_driver"`
	Mount        []Mount  `key:"mount"`
	Mounts       []Mount  `key:"mounts"`
	Devices      []struct {
		HostPath          string `key:"host_path"`
		ContainerPath     string `key:"container_path"`
		CgroupPermissions string `key:"cgroup_permissions"`
	} `key:"devices"`
	ReadonlyRootfs bool              `key:"readonly_rootfs"`
	ShmSize        int64             `key:"shm_size"`
	StorageOpt     map[string]string `key:"storage_opt,block"`

	NetworkMode          string           `key:"network_mode"`
	Ports                []string         `key:"ports"`
	PortMap              map[string]int64 `key:"port_map"`
	Hostname             string           `key:"hostname"`
	ExtraHosts           []string         `key:"extra_hosts"`
	DNSServers           []string         `key:"dns_servers"`
	DNSSearchDomains     []string         `key:"dns_search_domains"`
	DNSOptions           []string         `key:"dns_options"`
	NetworkAliases       []string         `key:"network_aliases"`
	IPv4Address          string           `key:"ipv4_address"`
	IPv6Address          string           `key:"ipv6_address"`
	MACAddress           string           `key:"mac_address"`
	AdvertiseIPv6Address bool             `key:"advertise_ipv6_address"`

	CapAdd      []string          `key:"cap_add"`
	CapDrop     []string          `key:"cap_drop"`
	Privileged  bool              `key:"privileged"`
	SecurityOpt []string          `key:"security_opt"`
	PIDMode     string            `key:"pid_mode"`
	IPCMode     string            `key:"ipc_mode"`
	UTSMode     string            `key:"uts_mode"`
	UsernsMode  string            `key:"userns_mode"`
	Cgroupns    string            `key:"cgroupns"`
	Sysctl      map[string]string `key:"sysctl"`

	Ulimit          map[string]string `key:"ulimit"`
	PidsLimit       int64             `key:"pids_limit"`
	MemoryHardLimit int64             `key:"memory_hard_limit"`
	CPUHardLimit    bool              `key:"cpu_hard_limit"`
	CPUCFSPeriod    int64             `key:"cpu_cfs_period"`
	CpusetCPUs      string            `key:"cpuset_cpus"`
	OOMScoreAdj     int64             `key:"oom_score_adj"`

	Labels  map[string]string `key:"labels"`
	Logging *struct {
		Type   string            `key:"type"`
		Driver string            `key:"driver"`
		Config map[string]string `key:"config"`
	} `key:"logging"`
	Healthchecks *struct {
		Disable bool `key:"disable"`
	} `key:"healthchecks"`
	Runtime                 string `key:"runtime"`
	Isolation               string `key:"isolation"`
	ContainerExistsAttempts int64  `key:"container_exists_attempts"`
}

// Mount is a mount block.
type Mount struct {
	Type        string `key:"type"`
	Target      string `key:"target"`
	Source      string `key:"source"`
	Readonly    bool   `key:"readonly"`
	BindOptions struct {
		Propagation string `key:"propagation"`
	} `key:"bind_options"`
	TmpfsOptions struct {
		Size int64 `key:"size"`
		Mode int64 `key:"mode"`
	} `key:"tmpfs_options"`
	VolumeOptions struct {
		NoCopy       bool              `key:"no_copy"`
		Labels       map[string]string `key:"labels"`
		DriverConfig *struct {
			Name    string            `key:"name"`
			Options map[string]string `key:"options"`
		} `key:"driver_config"`
	} `key:"volume_options"`
}
