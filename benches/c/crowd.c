// SPDX-License-Identifier: MIT OR Apache-2.0
/* crowd COUNT BYTES: so many processes sleep. The first reads its BYTES at random in each turn. */
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "turns.h"

/* Enough for the daemon to track a process. Forks share it, so a crowd takes little memory. */
static volatile char ballast[3 << 20];
static volatile char *heap;
static size_t bytes;

static void read_one(void)
{
	require(heap[random_below(bytes >> 12) << 12] == 1);
}

int main(int argc, char **argv)
{
	require(argc == 3);
	memset((void *)ballast, 1, sizeof(ballast));
	for (int sleeper = 1; sleeper < atoi(argv[1]); sleeper++) {
		pid_t child = fork();

		require(child >= 0);
		if (child)
			continue;
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		for (;;)
			pause();
	}
	bytes = atol(argv[2]);
	heap = malloc(bytes);
	require(heap);
	memset((void *)heap, 1, bytes);
	take_turns(read_one);
}
