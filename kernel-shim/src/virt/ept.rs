//! Places a virtual machine's second-level page tables (EPT or NPT), and limits its block trades.

use hugepaged_mmshim::abi;
use hugepaged_types::{GuestCensus, GuestRequest, Node, NodeShare, TablePlacement, Trades};

use crate::shim::process_error;
use crate::{Context, Result, Shim};

fn share_of((node, share): (Node, abi::Share)) -> NodeShare {
    NodeShare { node, tables: share.tables, roots: share.roots, vcpus: share.vcpus }
}

/// `None` if the process has no virtual machine.
pub(crate) fn execute(
    cx: &Context<'_>,
    shim: &Shim,
    request: GuestRequest,
) -> Result<Option<GuestCensus>> {
    cx.process.ensure_alive()?;
    let device = shim.device()?;
    let placement = request.placement.map(|placement| match placement {
        TablePlacement::Anywhere => abi::GUEST_ANYWHERE,
        TablePlacement::On(node) => node.0.into(),
        TablePlacement::Replicated => abi::GUEST_REPLICATED,
    });
    let max = i32::MAX.cast_unsigned();
    let credit = request.credit.map(|it| it.whole_regions().try_into().unwrap_or(max).min(max));
    let (guest, shares) = match device.guest(cx.process.pidfd(), placement, credit) {
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => return Ok(None),
        result => result.map_err(process_error("MMSHIM_IOC_GUEST"))?,
    };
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
