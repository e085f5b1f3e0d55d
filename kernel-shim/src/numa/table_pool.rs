//! The pool of 2 MiB blocks that page tables are allocated from.

use hugepaged_types::{Block, Frame, Node, PooledBlock};

use crate::{Error, Result, Shim};

/// `size` is a node's wanted number of blocks, which one call may not reach.
pub(crate) fn resize_and_list(shim: &Shim, size: Option<(Node, u32)>) -> Result<Vec<PooledBlock>> {
    let device = shim.device()?;
    if let Some((node, blocks)) = size {
        device.resize_pool(node.0.into(), blocks).map_err(Error::call("MMSHIM_IOC_RESIZE_POOL"))?;
    }
    let all = device.pool().map_err(Error::call("MMSHIM_IOC_LIST_POOL"))?;
    let blocks = all.iter().filter_map(|pooled| {
        Some(PooledBlock {
            block: Block::containing(Frame(pooled.frame)),
            node: Node(pooled.node.try_into().ok()?),
            free_pages: pooled.free.try_into().ok()?,
        })
    });
    Ok(blocks.collect())
}
