#define _GNU_SOURCE
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "stage.h"

static _Noreturn void supervise(pid_t command, const sigset_t *signals)
{
	for (;;) {
		int status, sig = sigwaitinfo(signals, NULL);
		pid_t pid;

		if (sig > 0 && sig != SIGCHLD)
			kill(command, sig);
		while ((pid = waitpid(-1, &status, WNOHANG)) > 0)
			if (pid == command)
				_exit(WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status));
	}
}

/*
 * Docker's "init = true". Returns in a child that is to run the command, while the
 * caller stays behind as PID 1 to pass signals on and reap orphans.
 */
void podns_become_init(void)
{
	sigset_t all, before;

	sigfillset(&all);
	sigprocmask(SIG_SETMASK, &all, &before);
	pid_t command = fork();
	if (command < 0)
		podns_fail(STEP_INIT);
	if (command > 0) {
		prctl(PR_SET_NAME, "podns-init");
		close(SHIM_FD);
		supervise(command, &all);
	}
	/* A terminal's signals must reach the command once, not also through us. */
	setpgid(0, 0);
	tcsetpgrp(STDIN_FILENO, getpid());
	sigprocmask(SIG_SETMASK, &before, NULL);
}
