//! The pool of 2 MiB blocks that page tables are allocated from: for each node, and for the replicas
//! of each group of vCPUs. One call may not reach the size that it asks for.

use std::{io, thread};

use hugepaged_mmshim::abi;
use hugepaged_types::{Block, Frame, Group, GroupBlock, GroupResize, Node, PooledBlock};

use crate::host::affinity::AffineThread;
use crate::{Error, Result, Shim};

/// Each block, its node or group, and its free pages.
fn blocks<Owner: TryFrom<i32>>(
    listed: io::Result<Vec<abi::Pooled>>,
) -> Result<impl Iterator<Item = (Block, Owner, u16)>> {
    Ok(listed.map_err(Error::call("MMSHIM_IOC_LIST_POOL"))?.into_iter().filter_map(|it| {
        Some((
            Block::containing(Frame(it.frame)),
            it.node.try_into().ok()?,
            it.free.try_into().ok()?,
        ))
    }))
}

pub(crate) fn of_nodes(shim: &Shim, resize: Option<(Node, u32)>) -> Result<Vec<PooledBlock>> {
    let device = shim.device()?;
    if let Some((node, blocks)) = resize {
        device.resize_pool(node.0.into(), blocks).map_err(Error::call("MMSHIM_IOC_RESIZE_POOL"))?;
    }
    let block = |(block, node, free_pages)| PooledBlock { block, node: Node(node), free_pages };
    Ok(blocks(device.pool())?.map(block).collect())
}

pub(crate) fn of_groups(shim: &Shim, resize: Option<&GroupResize>) -> Result<Vec<GroupBlock>> {
    let device = shim.device()?;
    if let Some(GroupResize { group, blocks, writers }) = resize {
        // The calling CPU is the first to write new blocks, so the call runs on the group's CPUs.
        let resize = || device.resize_group_pool(group.0, *blocks);
        let resized = if writers.is_empty() {
            resize()
        } else {
            thread::scope(|scope| AffineThread::spawn(scope, writers, resize)?.join())?
        };
        resized.map_err(Error::call("MMSHIM_IOC_RESIZE_POOL"))?;
    }
    let block = |(block, group, free_pages)| GroupBlock { block, group: Group(group), free_pages };
    Ok(blocks(device.group_pools())?.map(block).collect())
}
