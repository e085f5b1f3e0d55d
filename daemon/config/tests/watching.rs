//! When a config counts as changed.

use std::fs;
use std::os::unix::fs::symlink;

use hugepaged_config::{Source, Watch};

fn looks(watch: &mut Watch) -> [bool; 3] {
    [(); 3].map(|()| watch.has_changed())
}

#[test]
fn a_change_counts_from_the_second_look_until_it_is_read() {
    let folder = tempfile::tempdir().unwrap();
    let (main, drop_in) = (folder.path().join("config.toml"), folder.path().join("conf.d/a.toml"));
    fs::write(&main, "").unwrap();
    fs::create_dir(folder.path().join("conf.d")).unwrap();
    let mut watch = Watch::start(Source::file(&main));
    assert_eq!(looks(&mut watch), [false; 3]);
    let changes: [&dyn Fn() -> std::io::Result<()>; 4] = [
        &|| fs::write(&main, "version = 1"),
        &|| fs::write(&drop_in, "[no such"),
        &|| fs::remove_file(&drop_in),
        &|| fs::remove_file(&main),
    ];
    for (change, is_valid) in changes.into_iter().zip([true, false, true, false]) {
        change().unwrap();
        assert_eq!(looks(&mut watch), [false, true, true]);
        assert_eq!(watch.reload().is_ok(), is_valid);
        assert_eq!(looks(&mut watch), [false; 3]);
    }
}

#[test]
fn a_file_that_is_still_being_written_and_an_editors_draft_do_not_count() {
    let folder = tempfile::tempdir().unwrap();
    let main = folder.path().join("config.toml");
    fs::create_dir(folder.path().join("conf.d")).unwrap();
    let mut watch = Watch::start(Source::file(&main));
    fs::write(folder.path().join("conf.d/.a.toml"), "").unwrap();
    assert_eq!(looks(&mut watch), [false; 3]);
    for lines in 0..4 {
        fs::write(&main, "#\n".repeat(lines)).unwrap();
        assert!(!watch.has_changed());
    }
}

#[test]
fn the_kubelets_swap_of_a_link_counts() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    for version in ["..1", "..2"] {
        fs::create_dir(path(version)).unwrap();
        fs::write(path(version).join("config.toml"), "version = 1").unwrap();
    }
    symlink("..1", path("..data")).unwrap();
    symlink("..data/config.toml", path("config.toml")).unwrap();
    let mut watch = Watch::start(Source::file(path("config.toml")));
    symlink("..2", path("..data_tmp")).unwrap();
    fs::rename(path("..data_tmp"), path("..data")).unwrap();
    assert_eq!(looks(&mut watch), [false, true, true]);
}
