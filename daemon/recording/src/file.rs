//! The file: a line that names format and version, then blocks. A block is a gzip member, with its
//! own checksum, that holds pairs of a time and an entry in MessagePack.

use std::fs::File;
use std::io::{self, BufRead, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::path::Path;
use std::time::Duration;
use std::{mem, vec};

use flate2::Compression;
use flate2::bufread::GzDecoder;
use flate2::write::GzEncoder;
use hugepaged_policy::Time;

use crate::wire::Wire;
use crate::{Ending, Entry, Header};

pub const FORMAT_VERSION: u32 = 1;
const MAGIC: &str = "hugepaged recording ";
const MIN_FILE_BYTES: u64 = 64 << 10;
pub const MAX_FILE_BYTES: u64 = 1 << 30;

/// A block is closed at this size or age, which bounds what a crash loses.
const BLOCK_BYTES: usize = 256 << 10;
const BLOCK_AGE: Duration = Duration::from_secs(2);
/// The limit on a decompressed block. No entry comes near it.
const MAX_BLOCK_BYTES: u64 = 16 << 20;
/// Room that is kept for the block with the ending.
const ENDING_BYTES: u64 = 128;
/// The longest gap between entries. A running daemon reads memory usage every few seconds, and a
/// replay has to simulate the whole gap.
const MAX_SILENCE: Duration = Duration::from_secs(24 * 3600);

/// Reads a limit on a file's size, as a command line gives it.
pub fn parse_size_limit(text: &str) -> Result<u64, &'static str> {
    let size = hugepaged_config::parse_size(text).map(|size| size.0);
    size.filter(|size| (MIN_FILE_BYTES..=MAX_FILE_BYTES).contains(size))
        .ok_or("expected a size from 64KiB to 1GiB")
}

/// Never overwrites a file. A recording holds command lines, so only its requester may read it.
pub fn create_file(path: &Path) -> io::Result<File> {
    let file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    let [uid, gid] = ["SUDO_UID", "SUDO_GID"].map(|name| std::env::var(name).ok()?.parse().ok());
    // Some file systems have no owners, and root can still read the file.
    let _ = fchown(&file, uid, gid);
    Ok(file)
}

/// Writes a recording, up to a limit on its size.
pub struct Encoder<W> {
    output: W,
    room: u64,
    block: Vec<u8>,
    block_began: Time,
    latest: Time,
    ending: Option<Ending>,
}

fn encode(block: &mut Vec<u8>, time: Time, entry: &Entry) -> io::Result<()> {
    rmp_serde::encode::write(block, &(time.store(), entry.store())).map_err(io::Error::other)
}

fn pack(block: &[u8]) -> io::Result<Vec<u8>> {
    let mut packer = GzEncoder::new(Vec::new(), Compression::new(3));
    packer.write_all(block)?;
    packer.finish()
}

impl<W: Write> Encoder<W> {
    pub fn new(mut output: W, max_bytes: u64) -> io::Result<Self> {
        let line = format!("{MAGIC}{FORMAT_VERSION}\n");
        output.write_all(line.as_bytes())?;
        Ok(Self {
            output,
            room: max_bytes.min(MAX_FILE_BYTES).saturating_sub(line.len() as u64 + ENDING_BYTES),
            block: Vec::new(),
            block_began: Time::default(),
            latest: Time::default(),
            ending: None,
        })
    }

    /// Why the recording has ended, if it has. Nothing is written after that.
    pub fn ending(&self) -> Option<Ending> {
        self.ending
    }

    pub fn push(&mut self, time: Time, entry: &Entry) -> io::Result<()> {
        // An event and its commands share a block, so no file ends between them.
        let is_due = self.block.len() as u64 >= self.room.min(BLOCK_BYTES as u64)
            || time.since(self.block_began) >= BLOCK_AGE;
        if !entry.is_command() && (is_due || matches!(entry, Entry::Ended(_))) {
            self.close_block()?;
        }
        match (self.ending, entry) {
            (Some(_), _) => Ok(()),
            (None, &Entry::Ended(ending)) => self.end(time, ending),
            (None, _) => {
                if self.block.is_empty() {
                    self.block_began = time;
                }
                self.latest = time;
                encode(&mut self.block, time, entry)
            }
        }
    }

    fn close_block(&mut self) -> io::Result<()> {
        if self.block.is_empty() {
            return Ok(());
        }
        let packed = pack(&mem::take(&mut self.block))?;
        let Some(room) = self.room.checked_sub(packed.len() as u64) else {
            return self.end(self.block_began, Ending::SizeLimit);
        };
        self.room = room;
        self.output.write_all(&packed)
    }

    fn end(&mut self, time: Time, ending: Ending) -> io::Result<()> {
        self.ending = Some(ending);
        let mut block = Vec::new();
        encode(&mut block, time, &Entry::Ended(ending))?;
        self.output.write_all(&pack(&block)?)?;
        self.output.flush()
    }

    /// Ends the recording at its last entry, unless it has ended.
    pub fn finish(&mut self, ending: Ending) -> io::Result<Ending> {
        self.push(self.latest, &Entry::Ended(ending))?;
        Ok(self.ending.unwrap_or(ending))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("this is not a recording of hugepaged")]
    NotARecording,
    #[error("its format is version {0}, and this release reads up to {FORMAT_VERSION}")]
    TooNew(u32),
    #[error("nothing of it can be read: {0}")]
    Empty(String),
    #[error("the config in it is refused: {0}")]
    Config(#[from] hugepaged_config::Error),
}

/// Yields the entries up to the end, or up to the first damage.
#[derive(Default)]
pub struct Reader<'a> {
    file_bytes: usize,
    rest: &'a [u8],
    block: vec::IntoIter<(Time, Entry)>,
    pub header: Header,
    pub first: Time,
    /// `latest`, `ending` and `damage` are final once the iterator is exhausted.
    pub latest: Time,
    pub ending: Option<Ending>,
    pub damage: Option<String>,
}

impl<'a> Reader<'a> {
    pub fn new(file: &'a [u8]) -> Result<Self, Error> {
        let mut rest = file.strip_prefix(MAGIC.as_bytes()).ok_or(Error::NotARecording)?;
        let mut line = String::new();
        (&mut rest).take(12).read_line(&mut line).map_err(|_| Error::NotARecording)?;
        match line.trim_end().parse() {
            Ok(FORMAT_VERSION) => {}
            Ok(version @ 1..) => return Err(Error::TooNew(version)),
            _ => return Err(Error::NotARecording),
        }
        let mut reader = Self { file_bytes: file.len(), rest, ..Self::default() };
        let mut block = reader.unpack().map_err(Error::Empty)?.into_iter();
        let Some((first, Entry::Began(header))) = block.next() else {
            return Err(Error::Empty("it has no header".into()));
        };
        Ok(Self { block, header, first, latest: first, ..reader })
    }

    fn unpack(&mut self) -> Result<Vec<(Time, Entry)>, String> {
        let offset = self.file_bytes - self.rest.len();
        if self.rest.is_empty() {
            return Err(format!("it is cut off at byte {offset}"));
        }
        let mut block = Vec::new();
        match GzDecoder::new(&mut self.rest).take(MAX_BLOCK_BYTES).read_to_end(&mut block) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                return Err(format!("it is cut off in the block at byte {offset}"));
            }
            Err(_) => return Err(format!("the block at byte {offset} is damaged")),
            Ok(length) if length as u64 == MAX_BLOCK_BYTES => {
                return Err(format!("the block at byte {offset} is past the limit of 16 MiB"));
            }
            Ok(_) => {}
        }
        let (mut unread, mut entries) = (block.as_slice(), Vec::new());
        while !unread.is_empty() {
            let stored = rmp_serde::from_read(&mut unread).map_err(|_| {
                format!("the block at byte {offset} holds what this release cannot read")
            })?;
            entries.push(<(Time, Entry)>::load(stored));
        }
        Ok(entries)
    }

    fn advance(&mut self) -> Result<(Time, Entry), String> {
        loop {
            match self.block.next() {
                None => self.block = self.unpack()?.into_iter(),
                Some((time, _)) if time < self.latest || time.since(self.latest) > MAX_SILENCE => {
                    return Err("its clock jumps".into());
                }
                Some((_, entry)) if !entry.is_possible() => {
                    return Err("it holds a sample that no kernel gives".into());
                }
                Some(next) => return Ok(next),
            }
        }
    }
}

impl Iterator for Reader<'_> {
    type Item = (Time, Entry);

    fn next(&mut self) -> Option<Self::Item> {
        if self.ending.is_some() || self.damage.is_some() {
            return None;
        }
        match self.advance() {
            Ok((_, Entry::Ended(ending))) => self.ending = Some(ending),
            Ok((time, entry)) => {
                self.latest = time;
                return Some((time, entry));
            }
            Err(damage) => self.damage = Some(damage),
        }
        None
    }
}
