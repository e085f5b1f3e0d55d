//! The lines between a guest and its host. Each begins with its kind and that kind's version.

use std::fmt::Write;

use hugepaged_types::{GuestBlock, MAX_CPUS, Node, VcpuNodes};

const TABLES: &str = "tables/1";
const HOMES: &str = "homes/1";
/// The host's only line, which it sends only in answer to [`HOMES`].
const VCPUS: &str = "vcpus/1";
const UNKNOWN_NODE: &str = "-";
/// The longest line, with its newline. A virtio port takes this much in one write.
pub const MAX_LINE_BYTES: usize = 32 << 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GuestMessage {
    /// All the blocks that hold the guest's page tables.
    Tables(Vec<GuestBlock>),
    /// Asks where the guest's vCPUs are, and names a node for some of those blocks.
    Homes(Vec<(GuestBlock, Node)>),
}

/// Leaves out the words that do not fit.
fn line(kind: &str, words: impl Iterator<Item = String>) -> String {
    let mut line = kind.to_owned();
    for word in words {
        if line.len() + " \n".len() + word.len() > MAX_LINE_BYTES {
            break;
        }
        let _ = write!(line, " {word}");
    }
    line + "\n"
}

fn words(line: &[u8]) -> Option<(&str, impl Iterator<Item = &str>)> {
    let mut words = str::from_utf8(line).ok()?.strip_suffix('\n')?.split(' ');
    Some((words.next()?, words))
}

impl GuestMessage {
    pub fn encode(&self) -> String {
        match self {
            Self::Tables(blocks) => line(TABLES, blocks.iter().map(|block| block.0.to_string())),
            Self::Homes(homes) => {
                line(HOMES, homes.iter().map(|(block, node)| format!("{}:{node}", block.0)))
            }
        }
    }

    pub fn decode(line: &[u8]) -> Option<Self> {
        let block = |word: &str| word.parse().ok().map(GuestBlock);
        let home = |word: &str| {
            let (number, node) = word.split_once(':')?;
            Some((block(number)?, Node(node.parse().ok()?)))
        };
        match words(line)? {
            (TABLES, words) => words.map(block).collect::<Option<_>>().map(Self::Tables),
            (HOMES, words) => words.map(home).collect::<Option<_>>().map(Self::Homes),
            _ => None,
        }
    }
}

pub fn encode_answer(nodes: &[Option<Node>]) -> String {
    line(VCPUS, nodes.iter().map(|node| node.map_or(UNKNOWN_NODE.into(), |it| it.to_string())))
}

pub fn decode_answer(line: &[u8]) -> Option<VcpuNodes> {
    let (_, words) = words(line).filter(|(kind, _)| *kind == VCPUS)?;
    let node = |word: &str| match word {
        UNKNOWN_NODE => Some(None),
        number => number.parse().ok().map(Node).map(Some),
    };
    words.take(MAX_CPUS).map(node).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_reads_back_as_far_as_it_fits() {
        let mut random = fastrand::Rng::with_seed(1);
        for count in [0, 1, 100, 2900, 10_000] {
            let blocks: Vec<_> = (0..count).map(|_| GuestBlock(random.u32(..))).collect();
            let line = GuestMessage::Tables(blocks.clone()).encode();
            let Some(GuestMessage::Tables(read)) = GuestMessage::decode(line.as_bytes()) else {
                panic!("{line}")
            };
            assert!(line.len() <= MAX_LINE_BYTES && blocks.starts_with(&read));
            assert!(read.len() >= count.min(2900));
        }
    }

    #[test]
    fn each_kind_is_spelled_as_other_releases_expect() {
        let tables = GuestMessage::Tables(vec![GuestBlock(7), GuestBlock(9)]);
        let homes = GuestMessage::Homes(vec![(GuestBlock(7), Node(1))]);
        let question = GuestMessage::Homes(Vec::new());
        for (message, line) in
            [(tables, "tables/1 7 9\n"), (homes, "homes/1 7:1\n"), (question, "homes/1\n")]
        {
            assert_eq!(message.encode(), line);
            assert_eq!(GuestMessage::decode(line.as_bytes()), Some(message));
        }
        let (nodes, line) = (vec![Some(Node(1)), None, Some(Node(0))], "vcpus/1 1 - 0\n");
        assert_eq!(encode_answer(&nodes), line);
        assert_eq!(decode_answer(line.as_bytes()), Some(nodes));
    }

    #[test]
    fn anything_else_is_refused_whole() {
        let lines: [&[u8]; 12] = [
            b"\n",
            b"tables/1 7",
            b"tables/2 7\n",
            b"tables/10\n",
            b"tables/1 7  8\n",
            b"tables/1 7 -1\n",
            b"tables/1 4294967296\n",
            b"tables/1 \xff\n",
            b"homes/1 7\n",
            b"homes/1 7:\n",
            b"homes/1 7:65536\n",
            b"vcpus/1 0\n",
        ];
        assert_eq!(lines.map(GuestMessage::decode), [const { None }; 12]);
        let answers: [&[u8]; 4] = [b"vcpus/1 0", b"vcpus/2 0\n", b"vcpus/1 x\n", b"tables/1 0\n"];
        assert_eq!(answers.map(decode_answer), [const { None }; 4]);
    }
}
