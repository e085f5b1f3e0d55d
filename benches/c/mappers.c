// SPDX-License-Identifier: MIT OR Apache-2.0
/* mappers COUNT BYTES: so many processes map one segment, and each reads some of it every second. */
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "turns.h"

#define READS_PER_SECOND 100

static volatile char *segment;
static size_t bytes;

static void read_one(void)
{
	require(segment[random_below(bytes >> 12) << 12] == 1);
}

int main(int argc, char **argv)
{
	require(argc == 3);
	bytes = atol(argv[2]);
	segment = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	require(segment != MAP_FAILED);
	memset((void *)segment, 1, bytes);
	for (int mapper = 1; mapper < atoi(argv[1]); mapper++) {
		pid_t child = fork();

		require(child >= 0);
		if (child)
			continue;
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		for (random_state = mapper;; sleep(1))
			for (int i = 0; i < READS_PER_SECOND; i++)
				read_one();
	}
	take_turns(read_one);
}
