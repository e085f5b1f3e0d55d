// SPDX-License-Identifier: MIT OR Apache-2.0
/* Calls the functions of its own large text at random, in turns. TEXT_BYTES is given at build time. */
#include "turns.h"

#define FUNCTION_BYTES 512
#define FUNCTIONS (TEXT_BYTES / FUNCTION_BYTES)
#define TEXT_OF(number) #number
#define TEXT(number) TEXT_OF(number)

/* Each function returns its argument plus one. */
__asm__(".text\n"
	"functions:\n"
	".rept " TEXT(FUNCTIONS) "\n"
	"	lea 1(%rdi), %rax\n"
	"	ret\n"
	"	.fill " TEXT(FUNCTION_BYTES) " - 5, 1, 0xcc\n"
	".endr\n");

extern const char functions[];
static long calls;

static void call(void)
{
	long (*function)(long) = (long (*)(long))(functions + random_below(FUNCTIONS) * FUNCTION_BYTES);

	require(function(calls) == calls + 1);
	calls++;
}

int main(void)
{
	take_turns(call);
}
