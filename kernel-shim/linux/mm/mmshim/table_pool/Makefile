# SPDX-License-Identifier: GPL-2.0

obj-y := table_pool.o
