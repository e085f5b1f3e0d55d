//! A test with two halves. The host's starts a machine, in which the same test runs as the guest's.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::Once;
use std::time::{Duration, Instant};
use std::{env, thread};

use hugepaged_tests::harness::lab::{self, Setting};
use hugepaged_tests::harness::{Daemon, Launch, eventually, program, smaps_rollup};
use hugepaged_types::Bytes;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use procfs::PhysicalPageFlags;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::TempDir;

const IN_GUEST: &str = "HUGEPAGED_NESTED";
/// Linux switches huge pages off below 512 MiB.
pub const SMALL: Bytes = Bytes::mib(640);
/// q35 puts the RAM beyond this above 4 GiB.
const LOW_RAM: Bytes = Bytes::gib(2);

/// The other half.
pub struct Peer(BufReader<File>);

impl Peer {
    pub fn tell(&mut self, message: impl Serialize) {
        let line = serde_json::to_string(&message).unwrap() + "\n";
        self.0.get_mut().write_all(line.as_bytes()).unwrap();
    }

    pub fn hear<T: DeserializeOwned>(&mut self) -> T {
        let mut line = String::new();
        self.0.read_line(&mut line).unwrap();
        serde_json::from_str(&line).expect("the other half has failed")
    }

    /// Returns once both halves have come this far.
    pub fn meet(&mut self) {
        self.tell(());
        self.hear()
    }
}

/// In the guest: the device of the port with this name.
pub fn port(name: &str) -> PathBuf {
    let has_name = |entry: &fs::DirEntry| {
        fs::read_to_string(entry.path().join("name")).is_ok_and(|text| text.trim() == name)
    };
    let entry = fs::read_dir("/sys/class/virtio-ports").unwrap().flatten().find(has_name);
    PathBuf::from("/dev").join(entry.unwrap().file_name())
}

/// From a file such as `/proc/kpageflags`.
pub fn word(file: &File, index: u64) -> u64 {
    let mut bytes = [0; 8];
    file.read_exact_at(&mut bytes, index * 8).unwrap();
    u64::from_ne_bytes(bytes)
}

/// The guest, as its host sees it.
pub struct Machine {
    pub guest: Peer,
    pub pid: i32,
    /// Where QEMU has the RAM.
    ram: u64,
    pagemap: File,
    flags: File,
    runner: Runner,
    folder: TempDir,
}

struct Runner(Child);

impl Drop for Runner {
    fn drop(&mut self) {
        // If the machine has died, the runner is about to say why.
        let deadline = Instant::now() + Duration::from_secs(15);
        eventually(|| !matches!(self.0.try_wait(), Ok(None)) || Instant::now() > deadline);
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// QEMU has no option that aligns a memfd, so the manual has it load this.
fn alignment_library() -> String {
    let print = ["--quiet", "--preload", "--", "printenv", "LD_PRELOAD"];
    let output = Command::new(program("hugepaged")).args(print).output().unwrap();
    String::from_utf8(output.stdout).unwrap().trim().into()
}

pub fn is_guest() -> bool {
    env::var_os(IN_GUEST).is_some()
}

/// QEMU asks for huge pages, so only this keeps its faults from getting them.
pub fn host_on_base_pages() -> Option<Setting> {
    (!is_guest()).then(|| Setting::thp("never"))
}

/// Sizes above 2 GiB are aligned for 1 GiB pages, as the manual says.
pub fn run(ram: Bytes, guest: impl FnOnce(&mut Peer), host: impl FnOnce(&mut Machine)) {
    let backend = if ram > LOW_RAM { "file,mem-path=/dev/zero,align=1G" } else { "ram" };
    run_on(backend, ram, guest, host);
}

/// `backend` is what follows `memory-backend-` for QEMU.
pub fn run_on(
    backend: &str,
    ram: Bytes,
    guest: impl FnOnce(&mut Peer),
    host: impl FnOnce(&mut Machine),
) {
    lab::require();
    if is_guest() {
        let port = File::options().read(true).write(true).open(port("peer")).unwrap();
        let mut host = Peer(BufReader::new(port));
        host.meet();
        guest(&mut host);
        return host.meet();
    }
    let mut machine = Machine::boot(backend, ram);
    host(&mut machine);
    machine.guest.meet();
    assert!(machine.runner.0.wait().unwrap().success(), "the guest's test or its kernel failed");
}

/// The CPU on each node that may run a nested guest. For why CPU 0 may not, see the lab's manual.
const GUEST_CPUS: [usize; 2] = [2, 1];

/// Does nothing in the guest's half, which has one CPU.
pub fn pin(pid: i32, node: usize) {
    if !is_guest() {
        lab::pin(pid, GUEST_CPUS[node] as u64);
    }
}

/// QEMU 7.2's TCG can lose an interrupt while a nested guest exits, and the CPU then sleeps until
/// another comes. So each CPU sends the other one now and then, by moving a thread there.
fn keep_cpus_awake() {
    let move_to = |cpu| {
        let mut cpus = CpuSet::new();
        cpus.set(cpu).unwrap();
        sched_setaffinity(Pid::from_raw(0), &cpus).expect("the lab needs --cpus 3");
    };
    let [first, second] = GUEST_CPUS;
    for (home, away) in [(first, second), (second, first)] {
        thread::spawn(move || {
            loop {
                move_to(home);
                thread::sleep(Duration::from_millis(500));
                move_to(away);
            }
        });
    }
}

impl Machine {
    fn boot(backend: &str, ram: Bytes) -> Self {
        static AWAKE: Once = Once::new();
        AWAKE.call_once(keep_cpus_awake);
        let folder = tempfile::tempdir().unwrap();
        let (path, size) = (folder.path().display(), ram.0 >> 20);
        let listener = UnixListener::bind(folder.path().join("peer")).unwrap();
        let qemu = format!(
            "-name debug-threads=on -pidfile {path}/pid \
             -monitor unix:{path}/monitor,server=on,wait=off \
             -object memory-backend-{backend},id=ram,size={size}M -machine memory-backend=ram \
             -chardev socket,id=peer,path={path}/peer -device virtserialport,chardev=peer,name=peer \
             -chardev socket,id=hugepaged,path={path}/guests,reconnect=1 \
             -device virtserialport,chardev=hugepaged,name=org.hugepaged.0 -device virtio-balloon"
        );
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/vm/run"));
        command.args([
            "--kernel",
            &env::var("HUGEPAGED_NESTED_KERNEL").unwrap_or("shim-debug".into()),
            "--mem",
            &format!("{size}M"),
            "--qemu",
            &qemu,
            "--",
        ]);
        command.arg(env::current_exe().unwrap()).args(["--ignored", "--nocapture", "--exact"]);
        command.arg(thread::current().name().unwrap()).env(IN_GUEST, "1");
        if backend == "memfd" {
            command.env("LD_PRELOAD", alignment_library());
        }
        let runner = Runner(command.spawn().unwrap());

        listener.set_nonblocking(true).unwrap();
        let mut stream = None;
        assert!(eventually(|| listener.accept().map(|(it, _)| stream = Some(it)).is_ok()));
        let mut guest = Peer(BufReader::new(OwnedFd::from(stream.unwrap()).into()));
        // A port drops what arrives before the guest has opened it.
        guest.hear::<()>();
        guest.tell(());

        let pid = fs::read_to_string(folder.path().join("pid")).unwrap().trim().parse().unwrap();
        let may_use_cpu_0 = sched_getaffinity(Pid::from_raw(pid)).unwrap().is_set(0).unwrap();
        assert!(!may_use_cpu_0, "emulation corrupts a nested guest on CPU 0");
        let maps = procfs::process::Process::new(pid).unwrap().maps().unwrap();
        let (start, _) = maps.iter().map(|it| it.address).find(|it| it.1 - it.0 == ram.0).unwrap();
        let pagemap = File::open(format!("/proc/{pid}/pagemap")).unwrap();
        let flags = File::open("/proc/kpageflags").unwrap();
        Self { guest, pid, ram: start, pagemap, flags, runner, folder }
    }

    /// A daemon that manages QEMU and listens to the guest.
    pub fn daemon(&self, config: &str) -> Daemon {
        Launch::on([self.pid]).config(&self.listening(config)).start()
    }

    pub fn listening(&self, config: &str) -> String {
        format!("guests.listen = '{}/guests'\n{config}", self.folder.path().display())
    }

    pub fn monitor(&self, command: &str) {
        let mut monitor = UnixStream::connect(self.folder.path().join("monitor")).unwrap();
        writeln!(monitor, "{command}").unwrap();
        // The greeting, and then the echo.
        BufReader::new(monitor).lines().nth(1).unwrap().unwrap();
    }

    fn address_of(&self, guest_frame: u64) -> u64 {
        let address = Bytes::pages(guest_frame);
        let hole = if address > LOW_RAM { Bytes::gib(4).0 - LOW_RAM.0 } else { 0 };
        self.ram + address.0 - hole
    }

    /// The host's frame behind a frame of the guest.
    pub fn backing(&self, guest_frame: u64) -> Option<u64> {
        let entry = word(&self.pagemap, self.address_of(guest_frame) / 4096);
        (entry >> 63 == 1).then_some(entry & ((1 << 55) - 1))
    }

    pub fn is_huge(&self, guest_frame: u64) -> bool {
        self.backing(guest_frame).is_some_and(|frame| {
            frame % 512 == guest_frame % 512
                && word(&self.flags, frame) & PhysicalPageFlags::THP.bits() != 0
        })
    }

    pub fn count_huge(&self, guest_frames: &[u64]) -> usize {
        guest_frames.iter().filter(|&&frame| self.is_huge(frame)).count()
    }

    /// As reclaim or KSM might.
    pub fn split(&self, guest_frame: u64) {
        let address = self.address_of(guest_frame);
        let order = format!("{},{address:#x},{:#x}", self.pid, address + 4096);
        fs::write("/sys/kernel/debug/split_huge_pages", order).unwrap();
    }

    pub fn smaps(&self, key: &str) -> Bytes {
        smaps_rollup(self.pid, key)
    }
}
