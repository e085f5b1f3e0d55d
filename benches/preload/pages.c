// SPDX-License-Identifier: MIT OR Apache-2.0
//
// Puts another program on the pages of a peer. It has to run inside that program, as
// no process can clear PR_SET_THP_DISABLE or give MADV_HUGEPAGE on behalf of another.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define HUGE_PAGE (2UL << 20)
#define SHORTEST_PASS_NS 5000000

static const char *turn_line;
static int is_all_huge;
static int (*read_clock)(clockid_t, struct timespec *);

// Carrying on would measure one peer under the name of another.
static void require(int holds)
{
	if (!holds)
		abort();
}

static void allow_huge_pages(int signal)
{
	(void)signal;
	require(!prctl(PR_SET_THP_DISABLE, 0UL, 0UL, 0UL, 0UL));
}

static void advise_huge_pages(int signal)
{
	static char maps[1 << 20];
	int file = open("/proc/self/maps", O_RDONLY);
	size_t length = 0;
	ssize_t got;

	require(file >= 0);
	while ((got = read(file, maps + length, sizeof(maps) - 1 - length)) > 0)
		length += got;
	close(file);
	allow_huge_pages(signal);
	for (char *line = maps, *rest; *line; line = strchr(rest, '\n') + 1) {
		unsigned long start = strtoul(line, &rest, 16);
		unsigned long end = strtoul(rest + 1, &rest, 16);

		if (end - start >= HUGE_PAGE && !strncmp(rest, " rw-p", 5))
			require(!madvise((void *)start, end - start, MADV_HUGEPAGE));
	}
}

__attribute__((constructor)) static void start(void)
{
	turn_line = getenv("HUGEPAGED_BENCH_PASS");
	is_all_huge = !!getenv("HUGEPAGED_BENCH_ALL_HUGE");
	if (!getenv("HUGEPAGED_BENCH_BASE_PAGES"))
		return;
	require(!prctl(PR_SET_THP_DISABLE, 1UL, 0UL, 0UL, 0UL));
	// None of the programs has a use for these two.
	signal(SIGURG, allow_huge_pages);
	signal(SIGWINCH, advise_huge_pages);
}

// With glibc's switch for malloc's own calls, this stands in for THP `always`.
void *mmap(void *address, size_t length, int protection, int flags, int file, off_t offset)
{
	void *start = (void *)syscall(SYS_mmap, address, length, protection, flags, file, offset);

	if (is_all_huge && start != MAP_FAILED && (flags & MAP_ANONYMOUS) && !(flags & MAP_STACK))
		madvise(start, length, MADV_HUGEPAGE);
	return start;
}

void *mmap64(void *, size_t, int, int, int, off64_t) __attribute__((alias("mmap")));

static long long nanoseconds(void)
{
	struct timespec now;

	read_clock(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000000LL + now.tv_nsec;
}

// sysbench cannot be told to wait for its turn, but its worker reads the clock
// around each pass over its memory.
static void take_turns(void)
{
	static long long last;
	const char *line = last ? turn_line : "\nready\n";
	char go;

	if (!last || nanoseconds() - last >= SHORTEST_PASS_NS) {
		require(write(STDOUT_FILENO, line, strlen(line)) > 0);
		if (read(STDIN_FILENO, &go, 1) < 1)
			_exit(0);
	}
	last = nanoseconds();
}

int clock_gettime(clockid_t clock, struct timespec *time)
{
	if (!read_clock)
		read_clock = dlsym(RTLD_NEXT, "clock_gettime");
	if (turn_line && gettid() != getpid())
		take_turns();
	return read_clock(clock, time);
}
