// SPDX-License-Identifier: GPL-2.0
/*
 * What CONFIG_MMSHIM_PHYSICAL adds to the device.
 */
#include "physical.h"

static const struct mmshim_ioctl ioctls[] = {
	MMSHIM_IOCTL(FRAMES, struct mmshim_frames, mmshim_frames),
	MMSHIM_IOCTL(EVACUATE, struct mmshim_evacuate, mmshim_evacuate),
	MMSHIM_IOCTL(ZERO, struct mmshim_blocks, mmshim_zero),
	MMSHIM_IOCTL(RELEASE, struct mmshim_blocks, mmshim_release),
	MMSHIM_IOCTL(PLACE, struct mmshim_batch, mmshim_place),
	{}
};

static struct mmshim_layer layer = {
	.capabilities = MMSHIM_CAP_FRAMES | MMSHIM_CAP_RESERVE,
	.ioctls = ioctls,
};

static int __init mmshim_physical_init(void)
{
	mmshim_register(&layer);
	return 0;
}
subsys_initcall(mmshim_physical_init);
