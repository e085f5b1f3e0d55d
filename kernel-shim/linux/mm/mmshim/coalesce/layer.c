// SPDX-License-Identifier: GPL-2.0
/*
 * What CONFIG_MMSHIM_COALESCE adds to the device.
 */
#include "move.h"

static const struct mmshim_ioctl ioctls[] = {
	MMSHIM_IOCTL(MOVE, struct mmshim_batch, mmshim_move),
	MMSHIM_IOCTL(ANCHOR, struct mmshim_anchors, mmshim_anchor),
	{}
};

static struct mmshim_layer layer = {
	.capabilities = MMSHIM_CAP_MOVE | MMSHIM_CAP_ANCHOR,
	.ioctls = ioctls,
	.release = mmshim_anchors_release,
};

static int __init mmshim_coalesce_init(void)
{
	mmshim_register(&layer);
	return 0;
}
subsys_initcall(mmshim_coalesce_init);
