/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* The protocol of src/programs/mod.rs: work a turn for each byte of input, and print the work done. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define TURN_NS 100000000
#define BATCH 256
#define require(holds) ((holds) ? (void)0 : (fprintf(stderr, "failed: %s\n", #holds), exit(1)))

static uint64_t random_state = 1;

/* Knuth's linear congruential generator for MMIX. Only its high bits are good. */
static inline uint64_t random_below(uint64_t bound)
{
	random_state = random_state * 6364136223846793005ULL + 1442695040888963407ULL;
	return (random_state >> 32) * bound >> 32;
}

static inline int64_t nanoseconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static inline void take_turns(void (*work)(void))
{
	setvbuf(stdout, NULL, _IOLBF, 0);
	puts("ready");
	while (getchar() != EOF) {
		long done = 0;

		for (int64_t end = nanoseconds() + TURN_NS; nanoseconds() < end; done += BATCH)
			for (int i = 0; i < BATCH; i++)
				work();
		printf("turn %ld\n", done);
	}
}
