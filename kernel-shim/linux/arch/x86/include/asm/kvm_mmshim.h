/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The interface between KVM and /dev/mmshim.
 */
#ifndef _ASM_X86_KVM_MMSHIM_H
#define _ASM_X86_KVM_MMSHIM_H

#ifdef CONFIG_MMSHIM_GUESTS

#include <linux/mm.h>
#include <uapi/linux/mmshim.h>

struct kvm_vcpu;

/*
 * A "place" is a node plus one, or 0 for anywhere. It is a part of each table's
 * role, so vCPUs with different places get different roots, and all that visits
 * every root of a VM keeps these replicas coherent.
 */
#define KVM_MMSHIM_REPLICATED	(MMSHIM_GUEST_NODES + 1)

struct kvm_mmshim {
	u32 manager;			/* the client that set @place or @credit, or 0 */
	u8 place;			/* or KVM_MMSHIM_REPLICATED */
	atomic_t tables[MMSHIM_GUEST_NODES];
	atomic_t credit;
	atomic64_t traded, refused, throttled, malformed;
};

static inline void *kvm_mmshim_alloc_table(unsigned int place, gfp_t gfp)
{
	struct page *page = place ? alloc_pages_node(place - 1, gfp, 0) : alloc_page(gfp);

	return page ? page_address(page) : NULL;
}

static inline void kvm_mmshim_count_table(struct kvm_mmshim *shim, void *table, int nr)
{
	int nid = page_to_nid(virt_to_page(table));

	if (nid < MMSHIM_GUEST_NODES)
		atomic_add(nr, &shim->tables[nid]);
}

struct mmshim_kvm_ops {
	/* @shares has MMSHIM_GUEST_NODES items, all zero. */
	int (*visit)(struct mm_struct *mm, u32 client, struct mmshim_guest *arg,
		     struct mmshim_share *shares);
	void (*client_closed)(void);
};

/* mm/mmshim/guests/ */
void mmshim_set_kvm(const struct mmshim_kvm_ops *ops);
bool mmshim_swap_backing(struct mm_struct *mm, unsigned long from, unsigned long to);

/* arch/x86/kvm/mmshim.c */
void kvm_mmshim_init(void);
void kvm_mmshim_exit(void);
void kvm_mmshim_vcpu_load(struct kvm_vcpu *vcpu, int cpu);
void kvm_mmshim_change_place(struct kvm_vcpu *vcpu);
long kvm_mmshim_trade(struct kvm_vcpu *vcpu, u64 list, unsigned long nr);

#else

#define kvm_mmshim_vcpu_load(vcpu, cpu)	do { } while (0)

#endif /* CONFIG_MMSHIM_GUESTS */

#endif /* _ASM_X86_KVM_MMSHIM_H */
