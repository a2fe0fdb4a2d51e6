// Prints the IPv4 addresses that the C library finds for a name.
#include <arpa/inet.h>
#include <netdb.h>
#include <stdio.h>

int main(int argc, char **argv)
{
	struct addrinfo hints = { .ai_socktype = SOCK_STREAM }, *found;

	if (argc != 2 || getaddrinfo(argv[1], NULL, &hints, &found) != 0)
		return 1;
	for (; found; found = found->ai_next)
		if (found->ai_family == AF_INET)
			puts(inet_ntoa(((struct sockaddr_in *)found->ai_addr)->sin_addr));
	return 0;
}
