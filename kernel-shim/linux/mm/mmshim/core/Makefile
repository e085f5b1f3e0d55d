# SPDX-License-Identifier: GPL-2.0

obj-y := device.o region.o batch.o walk.o node.o
obj-y += scan.o promote.o demote.o govern.o
