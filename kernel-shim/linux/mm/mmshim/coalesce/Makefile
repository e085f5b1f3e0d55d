# SPDX-License-Identifier: GPL-2.0

obj-y := layer.o lookup.o exchange.o evict.o move.o anchors.o
obj-y += fuse.o claim.o
