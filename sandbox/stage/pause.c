#define _GNU_SOURCE
#include <grp.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "stage.h"

#define PAUSE_ID 65535

/*
 * PID 1 of a pod's shared pid namespace. With no handlers, no signal from inside
 * the pod reaches it; with SIGCHLD ignored, the kernel reaps orphans for it. It
 * ends, and takes the pod's processes along, when the shim's socket closes.
 */
void podns_pause(const char *empty_dir)
{
	struct report report = { STEP_READY, 0 };

	prctl(PR_SET_NAME, PAUSE_NAME);
	signal(SIGCHLD, SIG_IGN);
	for (int cap = 0; prctl(PR_CAPBSET_DROP, cap) == 0; cap++)
		;
	if (chroot(empty_dir) || chdir("/") || setgroups(0, NULL) ||
	    setresgid(PAUSE_ID, PAUSE_ID, PAUSE_ID) || setresuid(PAUSE_ID, PAUSE_ID, PAUSE_ID) ||
	    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_DUMPABLE, 0))
		podns_fail(STEP_PRIVILEGES);
	for (int fd = 0; fd < EXE_FD; fd++)
		close(fd);

	/* Leaves read, write and exit. Refused, harmlessly, under the agent's own filter. */
	prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT);

	if (write(SHIM_FD, &report, sizeof(report)) > 0)
		while (read(SHIM_FD, &report, sizeof(report)) > 0)
			;
	for (;;)
		syscall(SYS_exit, 0);
}
