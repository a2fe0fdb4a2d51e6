/* Prints a line for each file under a directory, with all that a layer says of it. */
#define _GNU_SOURCE
#include <ftw.h>
#include <stdio.h>
#include <string.h>
#include <sys/xattr.h>
#include <unistd.h>

static int print(const char *path, const struct stat *st, int kind, struct FTW *where)
{
	char target[256] = "", names[1024];
	unsigned char value[256];

	printf("%s mode=%o owner=%d:%d", path, st->st_mode, st->st_uid, st->st_gid);
	if (!S_ISDIR(st->st_mode))
		printf(" size=%ld links=%ld device=%lx", (long)st->st_size, (long)st->st_nlink, (long)st->st_rdev);
	if (readlink(path, target, sizeof(target) - 1) > 0)
		printf(" target=%s", target);

	ssize_t length = llistxattr(path, names, sizeof(names));
	for (char *name = names; name < names + length; name += strlen(name) + 1) {
		ssize_t size = lgetxattr(path, name, value, sizeof(value));

		printf(" %s=", name);
		for (ssize_t i = 0; i < size; i++)
			printf("%02x", value[i]);
	}
	putchar('\n');
	return length < 0;
}

int main(int argc, char **argv)
{
	return argc != 2 || nftw(argv[1], print, 16, FTW_PHYS);
}
