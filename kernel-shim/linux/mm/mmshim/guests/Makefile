# SPDX-License-Identifier: GPL-2.0

obj-y := guest.o backing.o scrub.o
obj-y += trade.o trade_place.o trade_evacuate.o
