// SPDX-License-Identifier: GPL-2.0
/*
 * KVM's half of /dev/mmshim: the nodes of a VM's TDP (EPT or NPT) tables, and the
 * hypercall by which a guest trades the backing of its blocks.
 */
#include <linux/kvm_host.h>
#include <linux/mmshim/core.h>
#include <linux/workqueue.h>

#include "mmu.h"
#include "mmu/mmu_internal.h"
#include "mmu/tdp_mmu.h"

/* Between two tries to take back the placement of a VM whose memory slots are changing. */
#define RETRY_DELAY	(HZ / 10)

static unsigned int place_for(struct kvm_vcpu *vcpu, int cpu)
{
	unsigned int place = READ_ONCE(vcpu->kvm->arch.shim.place);
	int nid = cpu_to_mem(cpu);

	if (place != KVM_MMSHIM_REPLICATED)
		return place;
	return nid < MMSHIM_GUEST_NODES ? nid + 1 : 0;
}

/* The cache's place is the vCPU's, and changes only with a reset of its MMU. */
void kvm_mmshim_vcpu_load(struct kvm_vcpu *vcpu, int cpu)
{
	if (place_for(vcpu, cpu) != vcpu->arch.mmu_shadow_page_cache.place)
		kvm_make_request(KVM_REQ_MMSHIM_PLACE, vcpu);
}

void kvm_mmshim_change_place(struct kvm_vcpu *vcpu)
{
	struct kvm_mmu_memory_cache *cache = &vcpu->arch.mmu_shadow_page_cache;

	/* If the vCPU moves after this, kvm_mmshim_vcpu_load() sees the new place. */
	scoped_guard(preempt) {
		unsigned int place = place_for(vcpu, smp_processor_id());

		if (place == cache->place)
			return;
		cache->place = place;
	}
	kvm_mmu_free_memory_cache(cache);
	kvm_mmu_reset_context(vcpu);
}

/* Roots last until they are invalidated, so the old tables go and the guest refaults. */
static int set_place(struct kvm *kvm, unsigned int place)
{
	/* The holder of slots_lock may be in reclaim, and so wait for our kvm_lock. */
	if (!mutex_trylock(&kvm->slots_lock))
		return -EBUSY;

	WRITE_ONCE(kvm->arch.shim.place, place);
	kvm_make_all_cpus_request(kvm, KVM_REQ_MMSHIM_PLACE);

	write_lock(&kvm->mmu_lock);
	kvm_tdp_mmu_invalidate_all_roots(kvm);
	kvm_make_all_cpus_request(kvm, KVM_REQ_MMU_FREE_OBSOLETE_ROOTS);
	write_unlock(&kvm->mmu_lock);

	kvm_tdp_mmu_zap_invalidated_roots(kvm);
	mutex_unlock(&kvm->slots_lock);
	return 0;
}

/* Undoes what a manager that has gone had set. Returns false if that must be tried again. */
static bool release_vm(struct kvm *kvm)
{
	struct kvm_mmshim *shim = &kvm->arch.shim;

	lockdep_assert_held(&kvm_lock);
	atomic_set(&shim->credit, 0);
	if (shim->place && set_place(kvm, 0))
		return false;
	WRITE_ONCE(shim->manager, 0);
	return true;
}

static void release_orphans(struct work_struct *work)
{
	struct kvm *kvm;

	guard(mutex)(&kvm_lock);
	list_for_each_entry(kvm, &vm_list, vm_list) {
		u32 manager = kvm->arch.shim.manager;

		if (manager && !mmshim_client_is_open(manager) && !release_vm(kvm))
			queue_delayed_work(system_unbound_wq, to_delayed_work(work), RETRY_DELAY);
	}
}

/* A worker, so that a manager's exit waits for no VM. */
static DECLARE_DELAYED_WORK(release_work, release_orphans);

static void client_closed(void)
{
	mod_delayed_work(system_unbound_wq, &release_work, 0);
}

static void count_shares(struct kvm *kvm, struct mmshim_share *shares)
{
	struct kvm_mmu_page *root;
	struct kvm_vcpu *vcpu;
	unsigned long i;
	int nid, cpu;

	for (nid = 0; nid < MMSHIM_GUEST_NODES; nid++)
		shares[nid].tables = max(atomic_read(&kvm->arch.shim.tables[nid]), 0);

	kvm_for_each_vcpu(i, vcpu, kvm) {
		cpu = READ_ONCE(vcpu->cpu);
		if (cpu >= 0 && cpu_to_mem(cpu) < MMSHIM_GUEST_NODES)
			shares[cpu_to_mem(cpu)].vcpus++;
	}

	/* A root and its page are freed a grace period after it leaves the list. */
	guard(rcu)();
	list_for_each_entry_rcu(root, &kvm->arch.tdp_mmu_roots, link) {
		nid = page_to_nid(virt_to_page(root->spt));
		/* A root that is being invalidated may count or not. */
		if (!data_race(root->role.invalid + 0) && nid < MMSHIM_GUEST_NODES)
			shares[nid].roots++;
	}
}

static int guest_ioctl(struct kvm *kvm, u32 client, struct mmshim_guest *arg,
		       struct mmshim_share *shares)
{
	struct kvm_mmshim *shim = &kvm->arch.shim;
	int err;

	if (arg->flags && shim->manager != client &&
	    (mmshim_client_is_open(shim->manager) || !release_vm(kvm)))
		return -EBUSY;

	if (arg->flags & MMSHIM_GUEST_PLACE) {
		if (!tdp_mmu_enabled)
			return -EOPNOTSUPP;
		err = set_place(kvm, arg->placement == MMSHIM_GUEST_REPLICATED ?
				     KVM_MMSHIM_REPLICATED : arg->placement + 1);
		if (err)
			return err;
	}
	if (arg->flags)
		WRITE_ONCE(shim->manager, client);
	if (arg->flags & MMSHIM_GUEST_GRANT)
		atomic_set(&shim->credit, arg->credit);

	arg->placement = shim->place == KVM_MMSHIM_REPLICATED ?
			 MMSHIM_GUEST_REPLICATED : shim->place - 1;
	arg->credit = atomic_read(&shim->credit);
	arg->traded = atomic64_read(&shim->traded);
	arg->refused = atomic64_read(&shim->refused);
	arg->throttled = atomic64_read(&shim->throttled);
	arg->malformed = atomic64_read(&shim->malformed);
	if (tdp_mmu_enabled)
		count_shares(kvm, shares);
	return 0;
}

/* kvm_lock keeps the VM, and with it the vendor's module, from going away. */
static int visit(struct mm_struct *mm, u32 client, struct mmshim_guest *arg,
		 struct mmshim_share *shares)
{
	struct kvm *kvm;

	guard(mutex)(&kvm_lock);
	list_for_each_entry(kvm, &vm_list, vm_list)
		if (kvm->mm == mm)
			return guest_ioctl(kvm, client, arg, shares);
	return -ENODEV;
}

void kvm_mmshim_init(void)
{
	static const struct mmshim_kvm_ops ops = { .visit = visit, .client_closed = client_closed };

	mmshim_set_kvm(&ops);
}

void kvm_mmshim_exit(void)
{
	mmshim_set_kvm(NULL);
	cancel_delayed_work_sync(&release_work);
}

/* The slot that holds the whole block at @gfn, or NULL. */
static struct kvm_memory_slot *slot_of_block(struct kvm_vcpu *vcpu, gfn_t gfn)
{
	struct kvm_memory_slot *slot = kvm_vcpu_gfn_to_memslot(vcpu, gfn);

	if (!IS_ALIGNED(gfn, PTRS_PER_PTE) || !kvm_is_visible_memslot(slot) ||
	    gfn + PTRS_PER_PTE > slot->base_gfn + slot->npages)
		return NULL;
	return slot;
}

/* Returns the counter that the pair belongs in. */
static atomic64_t *trade_pair(struct kvm_vcpu *vcpu, const struct mmshim_pair *pair)
{
	struct kvm_memory_slot *from = slot_of_block(vcpu, pair->from);
	struct kvm_memory_slot *to = slot_of_block(vcpu, pair->to);
	struct kvm_mmshim *shim = &vcpu->kvm->arch.shim;

	if (atomic_dec_if_positive(&shim->credit) < 0)
		return &shim->throttled;
	if (!from || !to || pair->from == pair->to)
		return &shim->malformed;

	/*
	 * Live migration would miss a swap. We hold kvm->srcu, so logging
	 * cannot begin until we are done.
	 */
	if ((from->flags | to->flags) &
	    (KVM_MEM_LOG_DIRTY_PAGES | KVM_MEM_READONLY | KVM_MEM_GUEST_MEMFD))
		return &shim->refused;

	return mmshim_swap_backing(vcpu->kvm->mm, __gfn_to_hva_memslot(from, pair->from),
				   __gfn_to_hva_memslot(to, pair->to)) ?
	       &shim->traded : &shim->refused;
}

/* The answer is in a register alone, so a guest cannot lose it. */
long kvm_mmshim_trade(struct kvm_vcpu *vcpu, u64 list, unsigned long nr)
{
	struct kvm_mmshim *shim = &vcpu->kvm->arch.shim;
	struct mmshim_pair pairs[MMSHIM_MAX_TRADES];
	unsigned long i, swapped = 0;
	atomic64_t *counter;

	if (!mmshim_client_is_open(READ_ONCE(shim->manager)))
		return -KVM_ENOSYS;

	/* A nested guest's frames are not this VM's. */
	if (!nr || nr > MMSHIM_MAX_TRADES || is_guest_mode(vcpu) ||
	    kvm_vcpu_read_guest(vcpu, list, pairs, nr * sizeof(*pairs))) {
		atomic64_inc(&shim->malformed);
		return -KVM_EINVAL;
	}

	for (i = 0; i < nr; i++) {
		counter = trade_pair(vcpu, &pairs[i]);
		atomic64_inc(counter);
		if (counter == &shim->traded)
			swapped |= BIT(i);
		cond_resched();
	}
	return (long)MMSHIM_HC_TRADE << 32 | swapped;
}
