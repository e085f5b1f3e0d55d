//! Configs that are not regular files.

use std::io::Write;
use std::os::fd::AsRawFd;
use std::{fs, io, thread};

use hugepaged_config::{Config, Source};
use nix::sys::stat::Mode;
use nix::unistd::mkfifo;

const TEXT: &str = "promotion.max_huge = '1G'";

fn expected() -> Config {
    Config::parse("test", TEXT).unwrap()
}

#[test]
fn a_fifo_is_read_only_if_something_writes_to_it() {
    let folder = tempfile::tempdir().unwrap();
    let source = Source::file(folder.path().join("fifo"));
    mkfifo(&source.file, Mode::S_IRWXU).unwrap();
    assert_eq!(source.load().unwrap_err().cause, "is a FIFO that nothing writes to");
    thread::scope(|scope| {
        scope.spawn(|| fs::write(&source.file, TEXT).unwrap());
        assert_eq!(source.load().unwrap(), expected());
    });
}

#[test]
fn a_pipe_is_loaded_however_late_its_writer_starts_but_not_reloaded() {
    let (reader, mut writer) = io::pipe().unwrap();
    let source = Source::file(format!("/dev/fd/{}", reader.as_raw_fd()));
    thread::scope(|scope| {
        scope.spawn(move || {
            // Longer than a FIFO may go without a writer.
            thread::sleep(std::time::Duration::from_millis(2500));
            writer.write_all(TEXT.as_bytes()).unwrap();
        });
        assert_eq!(source.load().unwrap(), expected());
    });
    assert_eq!(source.load().unwrap(), Config::default());
    assert!(source.reload().unwrap_err().cause.contains("is a pipe"));
}

#[test]
fn a_drop_in_may_be_masked_with_dev_null_but_cannot_be_a_fifo() {
    let folder = tempfile::tempdir().unwrap();
    let source = Source::file(folder.path().join("config.toml"));
    fs::write(&source.file, TEXT).unwrap();
    fs::create_dir(folder.path().join("conf.d")).unwrap();
    std::os::unix::fs::symlink("/dev/null", folder.path().join("conf.d/a.toml")).unwrap();
    assert_eq!([source.load(), source.reload()], [Ok(expected()), Ok(expected())]);
    let fifo = folder.path().join("conf.d/b.toml");
    mkfifo(&fifo, Mode::S_IRWXU).unwrap();
    assert_eq!(source.load().unwrap_err().file, fifo);
}
