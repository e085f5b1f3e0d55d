# SPDX-License-Identifier: GPL-2.0

obj-y := pool.o pressure.o install.o fault.o reserve.o
