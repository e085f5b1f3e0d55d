//! Promotion keeps memory on its nodes. These run on stock kernels too.

use hugepaged_tests::harness::lab::{self, Setting};
use hugepaged_tests::harness::{Daemon, Launch, Subject};
use hugepaged_tests::order::Order;
use hugepaged_types::Bytes;

use crate::{BALANCING, pages_on};

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn case_30_interleaved_memory_stays_spread_over_its_nodes() {
    let _settings = Setting::new(BALANCING, "0");
    for sampler in ["auto", "bpf"] {
        let mut subject = Subject::under_numactl("--interleave=0,1").with_hot_arena(32);
        Daemon::managing(&subject, &format!("sampling.sampler = '{sampler}'"))
            .wait_for_huge(&subject, 32);
        let [first, second] = [0, 1].map(|node| pages_on(&subject, node));
        assert!(first.abs_diff(second) <= 1024, "{first} and {second} pages with {sampler}");
        subject.verify();
    }
}

#[test]
#[ignore = "needs the VM lab: ./dev test --kernel"]
fn case_30_a_full_node_evicts_nothing_for_a_promotion_and_the_other_goes_on() {
    let _settings = Setting::new(BALANCING, "0");
    // Large per-CPU lists would hand their pages back later, and the node would be full no more.
    let _short_lists = Setting::new("/proc/sys/vm/percpu_pagelist_high_fraction", "100000");
    // So would a boosted watermark, when kswapd lowers it again.
    let _no_boost = Setting::new("/proc/sys/vm/watermark_boost_factor", "0");
    // And kswapd itself, if its high watermark lay 8 MiB above the low one, as THP's default has it.
    let _close_watermarks = Setting::new("/proc/sys/vm/min_free_kbytes", "8192");
    let mut on_full = Subject::under_numactl("--membind=1");
    on_full.order(Order::Reserve { regions: 8 });
    on_full.fill(0..8, 512);
    // It spills over once node 1 is at its watermark. MemFree omits the per-CPU lists.
    let mut filler = Subject::under_numactl("--preferred=1");
    let regions = lab::node_meminfo(1, "MemFree").whole_regions() + 64;
    filler.order(Order::Reserve { regions });
    filler.order(Order::DisableThp(true));
    filler.advise(0..regions, libc::MADV_POPULATE_WRITE);
    filler.order(Order::Lock(0..regions));
    assert!(pages_on(&filler, 1) <= (regions - 1) * 512, "node 1 had room for the whole filler");
    let on_other = Subject::under_numactl("--membind=0").with_hot_arena(8);
    on_full.heat(0..8);

    let stalls = || lab::vmstat("pgscan_direct") + lab::vmstat("compact_stall");
    let before = stalls();
    let daemon = Launch::on([on_full.pid(), on_other.pid()]).start();
    daemon.wait_for_huge(&on_other, 8);
    daemon.wait_for_state(on_full.pid(), "node-full", Bytes::REGION);
    daemon.wait_for_scans([on_full.pid()]);
    assert_eq!((on_full.huge(), stalls()), (Bytes::ZERO, before));
    drop(filler);
    daemon.wait_for_huge(&on_full, 8);
}
