# SPDX-License-Identifier: GPL-2.0

obj-y := layer.o table.o census.o migrate_tables.o
obj-y += live_tables.o locks.o deposits.o
