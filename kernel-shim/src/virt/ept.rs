//! Places a virtual machine's second-level page tables (EPT or NPT), and limits its block trades.

use hugepaged_mmshim::abi;
use hugepaged_types::{GuestCensus, GuestRequest, Node, NodeShare, TablePlacement, Trades};

use crate::{Context, Result};

fn share_of((node, share): (Node, abi::Share)) -> NodeShare {
    NodeShare { node, tables: share.tables, roots: share.roots, vcpus: share.vcpus }
}

/// `None` if the process has no virtual machine.
pub(crate) fn execute(cx: &Context<'_>, request: GuestRequest) -> Result<Option<GuestCensus>> {
    let placement = request.placement.map(|placement| match placement {
        TablePlacement::Anywhere => abi::GUEST_ANYWHERE,
        TablePlacement::On(node) => node.0.into(),
        TablePlacement::Replicated => abi::GUEST_REPLICATED,
    });
    let max = i32::MAX.cast_unsigned();
    let credit = request.credit.map(|it| it.whole_regions().try_into().unwrap_or(max).min(max));
    let reply =
        cx.ioctl("MMSHIM_IOC_GUEST", |device, fd| match device.guest(fd, placement, credit) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(None),
            result => result.map(Some),
        });
    let Some((guest, shares)) = reply? else { return Ok(None) };
    let shares = (0..).map(Node).zip(shares).filter(|(_, it)| *it != abi::Share::default());
    Ok(Some(GuestCensus {
        placement: match guest.placement {
            abi::GUEST_REPLICATED => TablePlacement::Replicated,
            node => node.try_into().map(Node).map(TablePlacement::On).unwrap_or_default(),
        },
        shares: shares.map(share_of).collect(),
        trades: Trades {
            done: guest.traded,
            refused: guest.refused,
            throttled: guest.throttled,
            malformed: guest.malformed,
        },
    }))
}
