# SPDX-License-Identifier: GPL-2.0

obj-y := replicate.o replica.o replica_hooks.o replica_pages.o replica_sets.o
obj-$(CONFIG_MMSHIM_DEBUG) += replicate_all.o
