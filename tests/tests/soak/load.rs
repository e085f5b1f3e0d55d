//! The programs that the soak runs, each of which checks its own data.

use std::process::{Child, Command};
use std::time::Duration;

use hugepaged_tests::harness::lab::Cgroup;
use hugepaged_tests::harness::{Daemon, Redis, Subject, eventually};
use hugepaged_tests::order::{Order, Work};
use hugepaged_types::Bytes;
use procfs::{Current, Meminfo};

const REGIONS: u64 = 48;
const KEYS: &str = "20000";
/// Rewrites random keys with the values that they have, so the digest must never change.
const REWRITE: &str = "math.randomseed(ARGV[2]) for i = 1, 2000 do \
    local key = 'key:' .. math.random(0, ARGV[1] - 1) redis.call('set', key, redis.call('get', key)) end";

pub struct Load {
    stress: Child,
    redis: Redis,
    digest: String,
    subject: Subject,
    giant: Option<Subject>,
    random: fastrand::Rng,
    _cgroup: Cgroup,
}

/// Leaves the subject and stress-ng less than they use, so that they swap.
pub fn squeeze(is_on: bool) {
    std::fs::write("/sys/fs/cgroup/soak/memory.high", if is_on { "120M" } else { "max" }).unwrap();
}

pub fn why_not_gigantic(giant: &Subject, daemon: &Daemon) -> String {
    daemon.text(&format!("explain --pid {}", giant.pid())) + &daemon.text("physical")
}

impl Load {
    pub fn start(length: Duration, seed: u64, daemon: &Daemon) -> Self {
        let redis = Redis::start(true);
        redis.call(&["DEBUG", "POPULATE", KEYS, "key", "1000"]);
        redis.call(&["CONFIG", "SET", "rdbcompression", "no"]);
        let has_room = Meminfo::current().unwrap().mem_total > 5 << 30;
        let giant = has_room.then(|| {
            // The kernel's own memory spoils most gigabytes of the first node.
            let mut giant = Subject::under_numactl("--membind=1");
            giant.order(Order::Reserve { regions: 512 });
            giant.advise(0..512, libc::MADV_HUGEPAGE);
            giant.order(Order::Touch { regions: 0..512, pages: 512 });
            giant.order(Order::Work(Work::Tap(512)));
            assert!(
                eventually(|| giant.gigantic() > Bytes::ZERO),
                "{}",
                why_not_gigantic(&giant, daemon)
            );
            giant
        });

        let cgroup = Cgroup::new("soak");
        let subject = Subject::start(cgroup.wrap(&Subject::command())).with_hot_arena(REGIONS);
        // At full priority, it would leave a slow kernel's operator a turn a minute.
        let mut stress = Command::new("nice");
        stress.arg("stress-ng");
        stress.args("--verify --oomable --abort --vm 1 --vm-bytes 64M --vm-keep".split(' '));
        stress.args(
            "--mmap 1 --mmap-bytes 16M --mremap 1 --mremap-bytes 16M --malloc 1 --malloc-max 512"
                .split(' '),
        );
        stress.arg(format!("--timeout={}", length.as_secs()));
        Self {
            stress: cgroup.wrap(&stress).current_dir("/tmp").spawn().unwrap(),
            digest: redis.digest(),
            redis,
            subject,
            giant,
            random: fastrand::Rng::with_seed(seed),
            _cgroup: cgroup,
        }
    }

    pub fn pid(&self) -> i32 {
        self.subject.pid()
    }

    /// The process that has room for a 1 GiB page, if the machine has.
    pub fn giant(&self) -> Option<&Subject> {
        self.giant.as_ref()
    }

    fn is_saving(&self) -> bool {
        let info = self.redis.call(&["INFO", "persistence"]);
        assert!(info.contains("rdb_last_bgsave_status:ok"), "{info}");
        info.contains("rdb_bgsave_in_progress:1")
    }

    pub fn churn(&mut self) {
        if !self.is_saving() {
            self.redis.call(&["BGSAVE"]);
        }
        self.redis.call(&["EVAL", REWRITE, "0", KEYS, &self.random.u16(..).to_string()]);

        let first = self.random.u64(..REGIONS - 8);
        let regions = first..first + 8;
        match self.random.u8(..10) {
            0 | 1 => {
                _ = self.subject.order(Order::Purge { regions, keep: self.random.u64(1..512) })
            }
            2 | 3 => self.subject.fill(regions, 512),
            4 => self.subject.heat(regions),
            5 => {
                self.subject.order(Order::Fork);
                self.subject.order(Order::Rewrite(regions));
                self.subject.order(Order::EndFork);
            }
            6 => {
                let nodes = if self.random.bool() { ["0", "1"] } else { ["1", "0"] };
                // It fails if some page was busy.
                Command::new("migratepages")
                    .arg(self.pid().to_string())
                    .args(nodes)
                    .status()
                    .unwrap();
            }
            7 | 8 => squeeze(self.random.u8(..3) == 0),
            _ => self.subject.verify(),
        }
        if let Some(giant) = &mut self.giant {
            giant.order(Order::Rewrite(0..512));
        }
    }

    pub fn finish(mut self) {
        assert!(self.stress.wait().unwrap().success(), "stress-ng found a fault");
        squeeze(false);
        self.subject.verify();
        self.giant.iter_mut().for_each(Subject::verify);
        assert_eq!(self.redis.digest(), self.digest);
        // The last snapshot, which a forked child wrote.
        assert!(eventually(|| !self.is_saving()));
        self.redis.call(&["DEBUG", "RELOAD", "NOSAVE"]);
        assert_eq!(self.redis.digest(), self.digest);
    }
}
