//! A scan reports what the page tables hold.

use std::os::fd::AsRawFd;

use hugepaged_mmshim::abi::{self, SCAN_ACCESSED, SCAN_CLEAR, SCAN_ZEROES, Status};
use hugepaged_types::{Region, Span};

use crate::support::area::{ANONYMOUS, Area, READ_WRITE};
use crate::support::guest::{Setting, nodes, wait_until};
use crate::support::lab::{Lab, strict};
use crate::support::process::Child;
use crate::support::{PAGE, REGION, sys};

fn addresses(regions: &[abi::Region]) -> Vec<u64> {
    regions.iter().map(|region| region.addr).collect()
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn it_counts_present_pages_and_skips_empty_regions() {
    let (lab, mut area) = (Lab::enter(), Area::empty(4));
    area.write((0..1).chain(2 * REGION + 12..4 * REGION));
    let found = lab.scan(&area, 0);
    let expected = [(0, 1), (2, 500), (3, 512)].map(|(index, present)| abi::Region {
        addr: area.region(index),
        present,
        page_shift: 12,
        ..Default::default()
    });
    let without_nodes: Vec<_> = found.iter().map(|&r| abi::Region { node: 0, ..r }).collect();
    assert_eq!(without_nodes, expected);
    assert_eq!(lab.me.pages(&area, "Rss"), 1013);
    area.check_all();
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn pages_are_lazily_free_until_they_are_written_again() {
    let (lab, mut area) = (Lab::enter(), Area::full());
    area.try_advise(112..REGION, libc::MADV_FREE).unwrap();
    area.write(112..212);
    let region = lab.scan_one(&area, 0);
    assert_eq!((region.present, region.lazy_free.into()), (512, lab.me.pages(&area, "LazyFree")));
    // Each CPU may hold back a batch of 31 from the LRU lists, and those are not marked yet.
    assert!((238..=300).contains(&region.lazy_free), "{region:?}");

    let huge = Area::full().collapsed();
    huge.try_advise(huge.all(), libc::MADV_FREE).unwrap();
    assert_eq!(lab.scan_one(&huge, 0).lazy_free, 512);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn it_reports_a_huge_page() {
    let (lab, area) = (Lab::enter(), Area::full().collapsed());
    let region = lab.scan_one(&area, SCAN_ACCESSED | SCAN_CLEAR | SCAN_ZEROES);
    assert_eq!((region.page_shift, region.present, region.shared), (21, 512, 0));
    assert_eq!(lab.me.huge_regions(&area), 1);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn the_zero_page_is_a_hole() {
    let (lab, mut area) = (Lab::enter(), Area::empty(2));
    area.write(0..10);
    area.check_all();
    let region = lab.scan_one(&area, SCAN_ACCESSED | SCAN_ZEROES);
    assert_eq!((region.present, region.accessed, region.shared, region.zero), (10, 10, 0, 0));

    let mut huge_zero_page = Area::empty(1);
    huge_zero_page.advise(0..REGION, libc::MADV_HUGEPAGE);
    huge_zero_page.check(0..1);
    assert_eq!(lab.scan(&huge_zero_page, SCAN_ACCESSED | SCAN_CLEAR | SCAN_ZEROES), []);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn it_counts_accesses_since_the_last_clear() {
    let (lab, mut area) = (Lab::enter(), Area::full());
    let look = |area: &Area, flags| {
        let region = lab.scan_one(area, flags);
        (region.accessed, region.edges)
    };
    assert_eq!(look(&area, SCAN_ACCESSED | SCAN_CLEAR), (512, 0));
    assert_eq!(look(&area, SCAN_ACCESSED), (0, 0));

    area.check(100..110);
    area.write([200]);
    assert_eq!(look(&area, 0), (0, 0));
    assert_eq!(look(&area, SCAN_ACCESSED), (11, 4));
    assert_eq!(look(&area, SCAN_ACCESSED), (11, 4), "counting must not clear");
    assert_eq!(look(&area, SCAN_CLEAR), (0, 0));
    assert_eq!(look(&area, SCAN_ACCESSED), (0, 0));

    area.check((0..REGION).step_by(2));
    assert_eq!(look(&area, SCAN_ACCESSED), (256, 511));
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_huge_page_is_accessed_wholly_or_not_at_all() {
    let (lab, mut area) = (Lab::enter(), Area::full().collapsed());
    for _ in 0..3 {
        area.check([77]);
        let region = lab.scan_one(&area, SCAN_ACCESSED | SCAN_CLEAR);
        assert_eq!((region.accessed, region.edges), (512, 0));
        assert_eq!(lab.scan_one(&area, SCAN_ACCESSED).accessed, 0);
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn clearing_hides_no_access_from_reclaim() {
    let lab = Lab::enter();
    for mut area in [Area::full(), Area::full().collapsed()] {
        area.check_all();
        lab.scan(&area, SCAN_CLEAR);
        assert_eq!(lab.me.pages(&area, "Referenced"), REGION);
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn pages_are_shared_until_written_or_left() {
    let (lab, mut area) = (Lab::enter(), Area::with(0..300));
    let child = Child::sharing(&mut area);
    assert_eq!(lab.scan_one(&area, 0).shared, 300);
    area.write(0..100);
    assert_eq!(lab.scan_one(&area, 0).shared, 200);
    assert_eq!(lab.scan_span(&child, area.span(), 0, 1)[0].shared, 200);
    assert_eq!(lab.me.pages(&area, "Shared_Dirty"), 200);
    child.finish();
    assert_eq!(lab.scan_one(&area, 0).shared, 0);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn a_huge_page_is_shared_after_fork() {
    let (lab, mut area) = (Lab::enter(), Area::full().collapsed());
    let child = Child::sharing(&mut area);
    let region = lab.scan_one(&area, 0);
    assert_eq!((region.page_shift, region.shared), (21, 512));

    area.write(0..12);
    let region = lab.scan_one(&area, 0);
    assert_eq!((region.page_shift, region.present, region.shared), (12, 512, 500));
    assert_eq!(lab.me.pages(&area, "Shared_Dirty"), 500);
    child.finish();
    assert_eq!(lab.scan_one(&area, 0).shared, 0);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn it_counts_swapped_pages_and_leaves_them_there() {
    let (lab, mut area) = (Lab::enter(), Area::with(0..100));
    area.swap_out(0..40);
    let region = lab.scan_one(&area, SCAN_ACCESSED | SCAN_CLEAR | SCAN_ZEROES);
    assert_eq!((region.present, region.swapped), (60, 40));
    assert_eq!(lab.me.pages(&area, "Swap"), 40);

    area.swap_out(0..100);
    let region = lab.scan_one(&area, 0);
    assert_eq!((region.present, region.swapped, region.node), (0, 100, -1));
    area.check_all();
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn it_counts_zero_filled_pages_when_asked() {
    let lab = Lab::enter();
    for mut area in [Area::full(), Area::full().collapsed()] {
        area.write_zeroes(400..REGION);
        area.bytes(400)[0] = 1;
        area.bytes(401)[PAGE - 1] = 1;
        assert_eq!(lab.scan_one(&area, 0).zero, 0);
        let region = lab.scan_one(&area, SCAN_ZEROES | SCAN_CLEAR);
        assert_eq!((region.present, region.zero), (512, 110));
        assert_eq!(lab.scan_one(&area, SCAN_ACCESSED).accessed, 0, "looking is no access");
        area.check(0..400);
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn merged_pages_are_flagged_and_shared() {
    let (lab, mut area) = (Lab::enter(), Area::full());
    (0..64).for_each(|page| area.stamp(page, u64::MAX));
    area.advise(0..REGION, libc::MADV_MERGEABLE);
    assert_eq!(lab.scan_one(&area, 0).flags, 0);
    {
        let _fast = Setting::new("/sys/kernel/mm/ksm/sleep_millisecs", "1");
        let _running = Setting::new("/sys/kernel/mm/ksm/run", "1");
        wait_until("KSM has merged the pages", || lab.me.pages(&area, "KSM") == 64);
    }
    let region = lab.scan_one(&area, 0);
    assert_eq!((region.flags, region.present, region.shared), (abi::REGION_KSM, 512, 64));
    assert_eq!(lab.promote(strict(area.start())), (Status::Shared, 0));
    area.check_all();
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn flags_describe_the_mapping() {
    let lab = Lab::enter();
    let flags_after = |change: fn(&mut Area)| {
        let mut area = Area::with(0..1);
        change(&mut area);
        lab.scan_one(&area, 0).flags
    };
    assert_eq!(flags_after(|a| a.advise(a.all(), libc::MADV_NOHUGEPAGE)), abi::REGION_NOHUGEPAGE);
    assert_eq!(flags_after(|a| a.protect(a.all(), libc::PROT_READ)), abi::REGION_READ_ONLY);
    assert_eq!(flags_after(|a| a.protect(a.all(), libc::PROT_NONE)), abi::REGION_READ_ONLY);
    let executable = flags_after(|a| a.protect(a.all(), READ_WRITE | libc::PROT_EXEC));
    assert_eq!(executable, abi::REGION_EXECUTABLE);
    assert_eq!(flags_after(|a| a.lock()), abi::REGION_LOCKED);
    let make_a_stack = |area: &mut Area| {
        area.map(area.all(), ANONYMOUS | libc::MAP_GROWSDOWN, -1);
        area.write(0..1);
    };
    assert_eq!(flags_after(make_a_stack), abi::REGION_GROWSDOWN);

    let area = Area::with(0..1);
    let _handler = sys::register_userfaultfd(&area);
    assert_eq!(lab.scan_one(&area, 0).flags, abi::REGION_USERFAULTFD);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn it_names_the_node_of_most_pages() {
    let lab = Lab::enter();
    let nodes = nodes();
    for (&most, &few) in nodes.iter().zip(nodes.iter().cycle().skip(1)) {
        let mut area = Area::empty(1);
        for (node, pages) in [(few, 0..10), (most, 10..40), (few, 40..50)] {
            sys::bind_to_node(Some(node));
            area.write(pages);
        }
        sys::bind_to_node(None);
        assert_eq!(lab.scan_one(&area, 0).node, most);
    }
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn only_whole_regions_of_private_anonymous_memory_are_reported() {
    let (lab, mut area) = (Lab::enter(), Area::empty(5));
    let file = tempfile::tempfile_in("/dev/shm").unwrap();
    file.set_len((REGION * PAGE) as u64).unwrap();
    area.map(0..REGION, libc::MAP_SHARED | libc::MAP_ANONYMOUS, -1);
    area.map(REGION..2 * REGION, libc::MAP_PRIVATE, file.as_raw_fd());
    area.write((0..5).map(|region| region * REGION));
    area.protect(3 * REGION - 1..3 * REGION, libc::PROT_READ);
    area.unmap(5 * REGION - 1..5 * REGION);
    assert_eq!(addresses(&lab.scan(&area, 0)), [area.region(3)]);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn it_crosses_sparse_terabytes_in_any_size_of_step() {
    const REGIONS: usize = 4 << 19;
    let (lab, mut area) = (Lab::enter(), Area::empty(REGIONS));
    let occupied = [0, 1, 511, 512, 1 << 18, REGIONS / 2 + 3, REGIONS - 1];
    let expected = occupied.map(|region| area.region(region));
    let child = Child::paused(|parent| {
        area.write(occupied.map(|region| region * REGION + 5));
        parent.pause();
    });
    for limit in [1, 3, usize::MAX] {
        assert_eq!(addresses(&lab.scan_span(&child, area.span(), 0, limit)), expected);
    }
    let everything = Span { start: Region::FIRST, end: Region::END };
    let mut found = addresses(&lab.scan_span(&child, everything, 0, usize::MAX));
    assert!(found.is_sorted_by(|a, b| a < b));
    found.retain(|addr| (area.start()..area.end()).contains(addr));
    assert_eq!(found, expected);
}

#[test]
#[ignore = "needs the patched kernel: ./dev test --kernel"]
fn it_clears_only_what_it_reports() {
    let (lab, mut area) = (Lab::enter(), Area::empty(3));
    area.write([0, REGION, 2 * REGION]);
    lab.device.scan(lab.me.pidfd(), area.span(), SCAN_CLEAR, 1).unwrap();
    let accessed: Vec<_> = lab.scan(&area, SCAN_ACCESSED).iter().map(|r| r.accessed).collect();
    assert_eq!(accessed, [0, 1, 1]);
}
