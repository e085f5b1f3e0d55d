//! A `test-subject` process, and the kernel's view of its memory.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use hugepaged_types::{Bytes, Region, VirtAddr};
use procfs::PhysicalPageFlags;

use super::program;
use crate::order::{ARENA_START, Mapped, Order, Work};

pub struct Subject {
    child: Child,
    answers: BufReader<ChildStdout>,
}

/// One figure of `/proc/PID/smaps_rollup`.
pub fn smaps_rollup(pid: i32, key: &str) -> Bytes {
    let text = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap();
    let value = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':')).unwrap();
    Bytes::kib(value.trim().trim_end_matches(" kB").parse().unwrap())
}

impl Subject {
    pub fn command() -> Command {
        Command::new(program("test-subject"))
    }

    pub fn start(mut command: Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut subject = Self { answers: BufReader::new(child.stdout.take().unwrap()), child };
        subject.answer().expect("the subject has not started");
        subject
    }

    pub fn under_numactl(option: &str) -> Self {
        let mut command = Command::new("numactl");
        command.arg(option).arg(program("test-subject"));
        Self::start(command)
    }

    /// An untouched arena.
    pub fn reserving(regions: u64) -> Self {
        let mut subject = Self::start(Self::command());
        subject.order(Order::Reserve { regions });
        subject
    }

    /// A file as the arena, untouched.
    pub fn mapping(path: &Path, regions: u64, how: Mapped) -> Self {
        let mut subject = Self::start(Self::command());
        subject.order(Order::MapObject { path: path.into(), regions, first_page: 0, how });
        subject
    }

    /// An arena that is full and hot.
    pub fn hot(regions: u64) -> Self {
        Self::start(Self::command()).with_hot_arena(regions)
    }

    /// Huge pages that hold `pages` pages of data each, and zeroes.
    pub fn bloated(regions: u64, pages: u64) -> Self {
        let mut subject = Self::reserving(regions);
        subject.fill(0..regions, pages);
        subject.advise(0..regions, libc::MADV_COLLAPSE);
        subject
    }

    /// Full, and read without a pause.
    pub fn working(regions: u64, work: fn(u64) -> Work) -> Self {
        let mut subject = Self::reserving(regions);
        subject.fill(0..regions, 512);
        subject.order(Order::Work(work(regions)));
        subject
    }

    pub fn with_hot_arena(mut self, regions: u64) -> Self {
        self.order(Order::Reserve { regions });
        self.fill(0..regions, 512);
        self.heat(0..regions);
        self
    }

    pub fn order(&mut self, order: Order) -> u64 {
        self.try_order(&order).expect("the subject has failed")
    }

    /// `None` if the subject has died.
    pub fn try_order(&mut self, order: &Order) -> Option<u64> {
        let line = serde_json::to_string(order).unwrap() + "\n";
        self.child.stdin.as_ref()?.write_all(line.as_bytes()).ok()?;
        self.answer()
    }

    fn answer(&mut self) -> Option<u64> {
        let mut line = String::new();
        self.answers.read_line(&mut line).ok()?;
        line.trim().parse().ok()
    }

    pub fn wait(&mut self) -> std::process::ExitStatus {
        self.child.wait().unwrap()
    }

    pub fn fill(&mut self, regions: Range<u64>, pages: u64) {
        self.order(Order::Fill { regions, pages });
    }

    pub fn adopt(&mut self, regions: Range<u64>, pages: u64) {
        self.order(Order::Adopt { regions, pages });
    }

    pub fn heat(&mut self, regions: impl IntoIterator<Item = u64>) {
        self.order(Order::Heat(regions.into_iter().collect()));
    }

    pub fn advise(&mut self, regions: Range<u64>, advice: i32) {
        self.order(Order::Advise { regions, advice });
    }

    pub fn verify(&mut self) {
        assert!(self.order(Order::Verify) > 0);
    }

    pub fn pid(&self) -> i32 {
        self.child.id().cast_signed()
    }

    pub fn region(index: u64) -> Region {
        Region(Region::containing(VirtAddr(ARENA_START)).0 + index)
    }

    pub fn huge(&self) -> Bytes {
        smaps_rollup(self.pid(), "AnonHugePages")
    }

    /// The shared memory and file pages that it maps by PMDs in its arena.
    pub fn pmd_mapped(&self) -> Bytes {
        let maps = procfs::process::Process::new(self.pid()).unwrap().smaps().unwrap();
        let arena = maps.iter().filter(|it| it.address.0 >> 40 == ARENA_START >> 40);
        let figures = arena
            .flat_map(|it| ["ShmemPmdMapped", "FilePmdMapped"].map(|key| it.extension.map[key]));
        Bytes(figures.sum())
    }

    /// Only the patched kernel has this figure.
    pub fn gigantic(&self) -> Bytes {
        smaps_rollup(self.pid(), "AnonPudMapped")
    }

    pub fn anonymous(&self) -> Bytes {
        smaps_rollup(self.pid(), "Anonymous")
    }

    pub fn rss(&self) -> Bytes {
        smaps_rollup(self.pid(), "Rss")
    }

    /// The frame of each page, by `pagemap`. Those of absent pages are zero.
    pub fn frames(&self, regions: Range<u64>) -> Vec<u64> {
        let [start, end] =
            [regions.start, regions.end].map(|r| Self::region(r).start().page_number());
        let mut bytes = vec![0; usize::try_from((end - start) * 8).unwrap()];
        let pagemap = File::open(format!("/proc/{}/pagemap", self.pid())).unwrap();
        pagemap.read_exact_at(&mut bytes, start * 8).unwrap();
        let entries = bytes.as_chunks().0.iter().map(|&entry| u64::from_ne_bytes(entry));
        entries.map(|entry| (entry >> 63) * (entry & ((1 << 55) - 1))).collect()
    }

    /// The number of physically contiguous runs there, and the percentage in the longest so many.
    pub fn contiguity(&self, regions: Range<u64>, longest: usize) -> (usize, usize) {
        let runs = self.runs(regions);
        (runs.len(), runs.iter().take(longest).sum::<usize>() * 100 / runs.iter().sum::<usize>())
    }

    /// The pages of each run, longest first.
    pub fn runs(&self, regions: Range<u64>) -> Vec<usize> {
        let frames = self.frames(regions);
        let mut runs: Vec<usize> = frames.chunk_by(|a, b| a + 1 == *b).map(<[_]>::len).collect();
        runs.sort_unstable_by(|a, b| b.cmp(a));
        runs
    }

    /// Those of the regions whose last page is the end of a huge page.
    pub fn huge_among(&self, regions: Range<u64>) -> Vec<u64> {
        let flags = File::open("/proc/kpageflags").unwrap();
        let is_huge = |&index: &u64| {
            let frame = self.frames(index..index + 1)[511];
            let mut word = [0; 8];
            flags.read_exact_at(&mut word, frame * 8).unwrap();
            frame % 512 == 511 && u64::from_ne_bytes(word) & PhysicalPageFlags::THP.bits() != 0
        };
        regions.filter(is_huge).collect()
    }
}

impl Drop for Subject {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
