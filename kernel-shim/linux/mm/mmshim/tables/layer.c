// SPDX-License-Identifier: GPL-2.0
/*
 * What CONFIG_MMSHIM_TABLES adds to the device.
 */
#include "table.h"

static const struct mmshim_ioctl ioctls[] = {
	MMSHIM_IOCTL(CENSUS, struct mmshim_tables, mmshim_table_census),
	MMSHIM_IOCTL(MIGRATE_TABLES, struct mmshim_batch, mmshim_migrate_tables),
	{}
};

static struct mmshim_layer layer = {
	.capabilities = MMSHIM_CAP_TABLES,
	.ioctls = ioctls,
};

static int __init mmshim_tables_init(void)
{
	mmshim_register(&layer);
	return 0;
}
subsys_initcall(mmshim_tables_init);
