# SPDX-License-Identifier: GPL-2.0

obj-y := device.o region.o batch.o node.o
obj-y += scan.o promote.o demote.o frames.o govern.o
obj-y += leaf.o attach.o
obj-y += pool.o pressure.o buddy.o destination.o install.o
obj-y += evacuate.o reserve.o zero.o release.o place.o fault.o
obj-y += lookup.o exchange.o evict.o move.o runs.o fuse.o claim.o
obj-y += table.o census.o migrate_tables.o live_tables.o deposits.o
obj-y += table_pool.o scrub.o trade.o guest.o backing.o
obj-y += replicate.o replica.o replica_hooks.o replica_pages.o replica_sets.o
