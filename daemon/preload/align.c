// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * An LD_PRELOAD library that places large shared mappings where a PMD can map them: at an address
 * that agrees with the file offset modulo 2 MiB. The address is only a hint to the kernel, so no
 * call fails that would have succeeded, and no mapping is replaced.
 *
 * It makes the system calls itself, since dlsym() may allocate, and allocators call mmap().
 */
#define _GNU_SOURCE
#include <errno.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <unistd.h>

#define HUGE_PAGE (2UL << 20)

/* An aligned address with room for @length bytes a moment ago, or NULL. */
static void *aligned_hint(size_t length, off_t offset)
{
	size_t padded = length + HUGE_PAGE;
	int saved_errno = errno;
	uintptr_t room;

	if (length < HUGE_PAGE || padded < length)
		return NULL;
	room = syscall(SYS_mmap, 0L, padded, (long)PROT_NONE,
		       (long)(MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE), -1L, 0L);
	errno = saved_errno;
	if (room == (uintptr_t)MAP_FAILED)
		return NULL;
	syscall(SYS_munmap, room, padded);
	return (void *)(room + (offset - room) % HUGE_PAGE);
}

void *mmap(void *address, size_t length, int protection, int flags, int fd, off_t offset)
{
	int is_placed = address || flags & (MAP_FIXED | MAP_FIXED_NOREPLACE | MAP_32BIT | MAP_HUGETLB);
	/* QEMU reserves addresses first, and then maps its RAM over the start of them. */
	int is_reservation = protection == PROT_NONE && flags & MAP_ANONYMOUS;

	if ((flags & MAP_SHARED || is_reservation) && !is_placed)
		address = aligned_hint(length, flags & MAP_ANONYMOUS ? 0 : offset);
	return (void *)syscall(SYS_mmap, address, length, (long)protection, (long)flags, (long)fd,
			       offset);
}

void *mmap64(void *address, size_t length, int protection, int flags, int fd, off64_t offset)
	__attribute__((alias("mmap")));

void *shmat(int id, const void *address, int flags)
{
	int saved_errno = errno;
	struct shmid_ds segment;

	/* Without SHM_REMAP, an address that has been taken meanwhile is refused. */
	if (!address && !(flags & SHM_REMAP) && !shmctl(id, IPC_STAT, &segment)) {
		void *hint = aligned_hint(segment.shm_segsz, 0);
		long attached = hint ? syscall(SYS_shmat, (long)id, hint, (long)flags) : -1;

		if (attached != -1)
			return (void *)attached;
	}
	errno = saved_errno;
	return (void *)syscall(SYS_shmat, (long)id, address, (long)flags);
}
