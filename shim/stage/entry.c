#define _GNU_SOURCE
#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "stage.h"

void podns_fail(enum step step)
{
	struct report report = { step, errno };

	if (write(SHIM_FD, &report, sizeof(report)) < 0)
		_exit(126);
	_exit(127);
}

/*
 * Ignored and blocked signals survive exec, and go-plugin ignores SIGINT. The raw
 * call also reaches the two signals that libc keeps for itself.
 */
static void reset_signals(void)
{
	const unsigned long default_action[4] = { 0 };
	sigset_t none;

	for (int sig = 1; sig < NSIG; sig++)
		syscall(SYS_rt_sigaction, sig, default_action, NULL, sizeof(uint64_t));
	sigemptyset(&none);
	sigprocmask(SIG_SETMASK, &none, NULL);
}

/* Runs before the Go runtime, which neither role ever starts. glibc passes argv. */
__attribute__((constructor)) static void entry(int argc, char **argv)
{
	if (argc != 2)
		return;
	int is_pause = strcmp(argv[0], PAUSE_NAME) == 0;
	if (!is_pause && strcmp(argv[1], STAGE_NAME) != 0)
		return;

	prctl(PR_SET_DUMPABLE, 0);
	close(EXE_FD);
	reset_signals();
	if (is_pause)
		podns_pause(argv[1]);
	podns_stage();
}
