/* Prints its effective uid and its capabilities. Unlike a shell, it gives none of them up. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int main(void)
{
	FILE *status = fopen("/proc/self/status", "r");
	char line[256];

	printf("euid %d\n", geteuid());
	while (status && fgets(line, sizeof(line), status))
		if (!strncmp(line, "Cap", 3) || !strncmp(line, "NoNewPrivs:", 11) || !strncmp(line, "Seccomp:", 8))
			fputs(line, stdout);
	puts("done");
	return 0;
}
