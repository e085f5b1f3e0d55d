//! Moves regions to other nodes, on any kernel.

use hugepaged_types::{MigratedToNode, Node, PAGES_PER_REGION, Region, VirtAddr};
use nix::errno::Errno;

use crate::{Cancel, Error, Result, Target, sys};

/// The resident pages of the region that are on other nodes.
fn strays(target: &Target, region: Region, home: Node) -> Result<Vec<VirtAddr>> {
    let pages: Vec<_> = (0..PAGES_PER_REGION).map(|index| region.page(index)).collect();
    let nodes =
        sys::move_pages(target.thread(), &pages, None).map_err(Error::call("move_pages"))?;
    let is_astray = |node: Option<Node>| node.is_some_and(|node| node != home);
    Ok(pages.into_iter().zip(nodes).filter(|it| is_astray(it.1)).map(|(page, _)| page).collect())
}

pub(crate) fn rehome(
    target: &Target,
    homes: &[(Region, Node)],
    cancel: &Cancel,
) -> Result<MigratedToNode> {
    let count = |pages: &[VirtAddr]| u32::try_from(pages.len()).unwrap_or(u32::MAX);
    let mut total = MigratedToNode::default();
    for &(region, home) in homes.iter().take_while(|_| !cancel.is_cancelled()) {
        let before = strays(target, region, home)?;
        if before.is_empty() {
            continue;
        }
        // The call goes by PID.
        target.ensure_alive()?;
        match sys::move_pages(target.thread(), &before, Some(home)) {
            // The node is full, or has left the cpuset. The next look shows what stayed.
            Ok(_) | Err(Errno::ENOMEM | Errno::EACCES | Errno::ENODEV) => {}
            Err(error) => return Err(Error::call("move_pages")(error)),
        }
        let misplaced = count(&strays(target, region, home)?);
        total.moved += count(&before).saturating_sub(misplaced);
        total.misplaced += misplaced;
    }
    Ok(total)
}
