#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/landlock.h>
#include <linux/seccomp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "stage.h"

#ifndef LANDLOCK_ACCESS_FS_REFER
#define LANDLOCK_ACCESS_FS_REFER (1ULL << 13)
#endif

static void *receive(size_t size)
{
	char *data = malloc(size + 1);

	if (!data)
		podns_fail(STEP_PLAN);
	for (size_t got = 0; got < size;) {
		ssize_t n = read(SHIM_FD, data + got, size - got);
		if (n <= 0)
			podns_fail(STEP_PLAN);
		got += n;
	}
	return data;
}

/* Takes count strings from *next, as a vector that ends in NULL. */
static char **take_strings(char **next, uint32_t count)
{
	char **vector = calloc(count + 1, sizeof(*vector));

	if (!vector)
		podns_fail(STEP_PLAN);
	for (uint32_t i = 0; i < count; i++) {
		vector[i] = *next;
		*next += strlen(*next) + 1;
	}
	return vector;
}

/*
 * A process in a Landlock domain cannot trace one outside it, nor read the files
 * of /proc that need that right. That side effect is the wall, so the ruleset
 * handles as little as it may and allows all of it. REFER must be among that, or
 * every rename between directories would fail.
 */
static int raise_wall(void)
{
	const uint64_t access = LANDLOCK_ACCESS_FS_MAKE_BLOCK | LANDLOCK_ACCESS_FS_REFER;
	struct landlock_ruleset_attr attr = { .handled_access_fs = access };
	struct landlock_path_beneath_attr root = {
		.allowed_access = access,
		.parent_fd = open("/", O_PATH | O_CLOEXEC),
	};
	int ruleset = syscall(SYS_landlock_create_ruleset, &attr, sizeof(attr), 0);

	return ruleset < 0 ||
	       syscall(SYS_landlock_add_rule, ruleset, LANDLOCK_RULE_PATH_BENEATH, &root, 0) ||
	       syscall(SYS_landlock_restrict_self, ruleset, 0);
}

static int load_filter(const struct plan *plan, struct sock_filter *filter)
{
	struct sock_fprog program = { plan->filter_size / sizeof(*filter), filter };

	return syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, plan->filter_flags, &program) != 0;
}

/* The kernel lowers ambient capabilities along with the inheritable ones. */
static int settle_capabilities(const struct plan *plan)
{
	struct __user_cap_header_struct header = { _LINUX_CAPABILITY_VERSION_3, 0 };
	struct __user_cap_data_struct sets[2];

	for (int cap = 0; cap < 64; cap++)
		if ((plan->borrowed >> cap & 1) && prctl(PR_CAPBSET_DROP, cap))
			return 1;
	for (int half = 0; half < 2; half++) {
		sets[half].effective = plan->effective >> (32 * half);
		sets[half].permitted = plan->permitted >> (32 * half);
		sets[half].inheritable = plan->ambient >> (32 * half);
	}
	return syscall(SYS_capset, &header, sets) != 0;
}

/* As execvp does, prefers any other complaint to "not found". */
static _Noreturn void exec_first(char **paths, char **argv, char **envp)
{
	int error = ENOENT;

	for (; *paths; paths++) {
		execve(*paths, argv, envp);
		if (errno == EACCES)
			error = errno;
		else if (errno != ENOENT && errno != ENOTDIR)
			podns_fail(STEP_EXEC);
		else if (access(*paths, F_OK) == 0)
			podns_fail(STEP_INTERPRETER);
	}
	errno = error;
	podns_fail(STEP_EXEC);
}

/*
 * The last step of every task and exec session: libcontainer has made the mounts
 * and changed user. The job's arguments and environment arrive only as data, so
 * nothing in them can influence this process while it holds borrowed capabilities.
 */
void podns_stage(void)
{
	if (fcntl(SHIM_FD, F_SETFD, FD_CLOEXEC))
		podns_fail(STEP_PLAN);
	struct plan *plan = receive(sizeof(*plan));
	struct sock_filter *filter = receive(plan->filter_size);
	char *strings = receive(plan->strings_size);
	char **paths = take_strings(&strings, plan->pathc);
	char **argv = take_strings(&strings, plan->argc);
	char **envp = take_strings(&strings, plan->envc);

	if ((plan->flags & PLAN_WALL) && raise_wall())
		podns_fail(STEP_WALL);
	if (plan->filter_size && load_filter(plan, filter))
		podns_fail(STEP_SECCOMP);
	if (settle_capabilities(plan))
		podns_fail(STEP_PRIVILEGES);
	if (plan->flags & PLAN_INIT)
		podns_become_init();
	exec_first(paths, argv, envp);
}
