# SPDX-License-Identifier: GPL-2.0

obj-y := layer.o buddy.o frames.o destination.o evacuate.o
obj-y += zero.o release.o place.o mlock.o
