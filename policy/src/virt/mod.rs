//! What a host does for its virtual machines, and a guest for its host.

mod block_nodes;
mod free_page_zeroing;
mod second_level;
mod table_blocks;

pub(crate) use block_nodes::BlockNodes;
pub(crate) use free_page_zeroing::FreePageZeroing;
pub(crate) use second_level::SecondLevel;
pub(crate) use table_blocks::GuestTables;
