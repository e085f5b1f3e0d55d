// SPDX-License-Identifier: MIT OR Apache-2.0
/* fill BYTES: writes every word of a new block, in order. */
#include "turns.h"

int main(int argc, char **argv)
{
	require(argc == 2);
	size_t words = atol(argv[1]) / sizeof(uint64_t);
	volatile uint64_t *block = malloc(words * sizeof(uint64_t));

	require(block);
	for (size_t word = 0; word < words; word++)
		block[word] = ~word;
}
