//! The fixtures are never written again: if one stops reading as below, then so do the recordings
//! that users have.
//!
//! `version-1.rec` holds the format's first entries, without the fields added since.
//! `version-1-500a106.rec` was written by that release, and holds every variant that it had.
//! `version-1-extended.rec` holds the variants and fields for private memory,
//! `version-1-objects.rec` those for shared memory and files too, and `version-1-growth.rec` all of
//! today's but those in `version-1-anchors.rec`.

mod entries;

use std::io::Read;

use entries::{
    TOOK, anchor_entries, as_released, extended_entries, growth_entries, header, object_entries,
    original_entries,
};
use flate2::read::MultiGzDecoder;
use hugepaged_policy::Time;
use hugepaged_recording::{Encoder, Ending, Entry, Error, MAX_FILE_BYTES, Reader};

const ORIGINAL: &[u8] = include_bytes!("../version-1.rec");
const RELEASED: &[u8] = include_bytes!("../version-1-500a106.rec");
const EXTENDED: &[u8] = include_bytes!("../version-1-extended.rec");
const OBJECTS: &[u8] = include_bytes!("../version-1-objects.rec");
const GROWTH: &[u8] = include_bytes!("../version-1-growth.rec");
const ANCHORS: &[u8] = include_bytes!("../version-1-anchors.rec");

fn write(entries: Vec<Entry>, ending: Ending) -> Vec<u8> {
    let mut file = Vec::new();
    let mut encoder = Encoder::new(&mut file, MAX_FILE_BYTES).unwrap();
    for entry in [Entry::Began(header())].into_iter().chain(entries) {
        encoder.push(Time(TOOK), &entry).unwrap();
    }
    encoder.finish(ending).unwrap();
    file
}

/// A file's MessagePack. Its gzip bytes may differ from one flate2 to the next.
fn uncompressed(file: &[u8]) -> Vec<u8> {
    let blocks = file.strip_prefix(b"hugepaged recording 1\n").unwrap();
    let mut bytes = Vec::new();
    MultiGzDecoder::new(blocks).read_to_end(&mut bytes).unwrap();
    bytes
}

#[test]
fn version_1_opens_whole() {
    let released = extended_entries().into_iter().filter_map(as_released).collect();
    for (file, entries) in [
        (ORIGINAL, original_entries()),
        (RELEASED, released),
        (EXTENDED, extended_entries()),
        (OBJECTS, object_entries()),
        (GROWTH, growth_entries()),
        (ANCHORS, anchor_entries()),
    ] {
        let mut reader = Reader::new(file).unwrap();
        assert_eq!(reader.header, header());
        let expected: Vec<_> = entries.into_iter().map(|entry| (Time(TOOK), entry)).collect();
        assert_eq!(reader.by_ref().collect::<Vec<_>>(), expected);
        assert_eq!((reader.ending, reader.damage), (Some(Ending::SizeLimit), None));
    }
}

#[test]
fn version_1_is_written_byte_for_byte() {
    for (file, entries) in [(GROWTH, growth_entries()), (ANCHORS, anchor_entries())] {
        assert_eq!(uncompressed(&write(entries, Ending::SizeLimit)), uncompressed(file));
    }
}

/// A file has one ending, so the fixtures cannot hold them all.
#[test]
fn every_ending_keeps_its_stored_name() {
    for (ending, stored) in [
        (Ending::AsAsked, &b"\xa5Ended\xa7AsAsked"[..]),
        (Ending::SizeLimit, b"\xa5Ended\xa9SizeLimit"),
        (Ending::DaemonExited, b"\xa5Ended\xacDaemonExited"),
        (Ending::FellBehind, b"\xa5Ended\xaaFellBehind"),
    ] {
        let file = write(Vec::new(), ending);
        assert!(uncompressed(&file).ends_with(stored), "{ending:?}");
        let mut reader = Reader::new(&file).unwrap();
        assert_eq!((reader.next(), reader.ending), (None, Some(ending)));
    }
}

#[test]
fn other_files_are_refused_by_name() {
    assert!(matches!(Reader::new(b"hugepaged recording 2\n"), Err(Error::TooNew(2))));
    assert!(matches!(Reader::new(b"hugepaged recording 1\n"), Err(Error::Empty(_))));
    assert!(matches!(Reader::new(b"[promotion]"), Err(Error::NotARecording)));
}
