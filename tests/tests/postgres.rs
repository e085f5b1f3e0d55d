//! PostgreSQL with default settings of the daemon, beside a twin that has none.

use std::process::{Child, Stdio};

use hugepaged_tests::harness::{Postgres, TreeMemory, eventually, program, skip};
use hugepaged_tests::needs_real_kernel;
use hugepaged_types::{Bytes, Share};

const SIZE: Bytes = Bytes::mib(240);
const CLIENTS: u16 = 16;

struct Load(Child);

impl Drop for Load {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn its_buffers_become_huge_its_page_tables_shrink_and_its_data_stays_sound() {
    needs_real_kernel!();
    if !Postgres::is_installed() {
        return skip("PostgreSQL 14 or later; run ./dev test");
    }
    let launcher =
        [&program("hugepaged").to_string_lossy(), "--quiet", "--preload", "--"].map(String::from);
    let servers = [&[][..], &launcher].map(|wrapper| Postgres::start(SIZE, wrapper));
    let _loads = servers
        .each_ref()
        .map(|it| Load(it.selects(CLIENTS).stdout(Stdio::null()).spawn().unwrap()));

    let memory = || servers.each_ref().map(|server| TreeMemory::of(server.pid()));
    let is_done = eventually(|| {
        let [alone, managed] = memory();
        managed.processes > CLIENTS.into()
            && managed.pmd_mapped >= Share::percent(95).of(servers[1].data)
            && managed.page_tables * 2 < alone.page_tables
    });
    let [alone, managed] = memory();
    assert!(is_done, "{alone:?} alone, {managed:?} managed");
    assert!(
        managed.total() <= Share::percent(102).of(alone.total()) + Bytes::mib(4),
        "{alone:?}, {managed:?}"
    );
    servers[1].check();
}
