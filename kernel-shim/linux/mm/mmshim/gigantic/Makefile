# SPDX-License-Identifier: GPL-2.0

obj-y := leaf.o attach.o fault.o
