//! Migrates regions to other NUMA nodes with `move_pages`, on any kernel.

use hugepaged_types::{MigratedToNode, Node, Region, VirtAddr};
use nix::errno::Errno;

use crate::{Context, Error, Process, Result, sys};

/// The resident pages of the region that are not on `node`.
fn misplaced_pages(process: &Process, region: Region, node: Node) -> Result<Vec<VirtAddr>> {
    let pages = process.page_nodes(region)?.into_iter();
    Ok(pages.filter(|&(_, actual)| actual != node).map(|(page, _)| page).collect())
}

pub(crate) fn to_node(cx: &Context<'_>, regions: &[(Region, Node)]) -> Result<MigratedToNode> {
    let process = cx.process;
    let count = |pages: &[VirtAddr]| u32::try_from(pages.len()).unwrap_or(u32::MAX);
    let mut total = MigratedToNode::default();
    for &(region, node) in regions.iter().take_while(|_| !cx.cancel.is_cancelled()) {
        let before = misplaced_pages(process, region, node)?;
        if before.is_empty() {
            continue;
        }
        // `move_pages` takes a PID, which may have been reused.
        process.ensure_alive()?;
        match sys::move_pages(process.thread(), &before, Some(node)) {
            // The node is full, or has left the cpuset. The next query shows which pages stayed.
            Ok(_) | Err(Errno::ENOMEM | Errno::EACCES | Errno::ENODEV) => {}
            Err(error) => return Err(Error::call("move_pages")(error)),
        }
        let misplaced = count(&misplaced_pages(process, region, node)?);
        total.moved += count(&before).saturating_sub(misplaced);
        total.misplaced += misplaced;
    }
    Ok(total)
}
