//! Places a virtual machine's second-level page tables (EPT or NPT), and limits its block trades.

use hugepaged_mmshim::abi;
use hugepaged_types::{GuestCensus, GuestRequest, Node, NodeShare, TablePlacement, Trades};

use crate::Result;
use crate::process::Process;
use crate::shim::{Shim, process_error};

pub(crate) struct Ept {
    pub shim: Shim,
}

impl Ept {
    /// `None` if the process has no virtual machine.
    pub fn execute(&self, process: &Process, request: GuestRequest) -> Result<Option<GuestCensus>> {
        process.ensure_alive()?;
        let device = self.shim.device()?;
        let placement = request.placement.map(|placement| match placement {
            TablePlacement::Anywhere => abi::GUEST_ANYWHERE,
            TablePlacement::On(node) => node.0.into(),
            TablePlacement::Replicated => abi::GUEST_REPLICATED,
        });
        let max = i32::MAX.cast_unsigned();
        let credit = request.credit.map(|it| it.whole_regions().try_into().unwrap_or(max).min(max));
        let (guest, shares) = match device.guest(process.pidfd(), placement, credit) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => return Ok(None),
            result => result.map_err(process_error("MMSHIM_IOC_GUEST"))?,
        };
        let shares = (0..).map(Node).zip(shares).filter(|(_, it)| *it != abi::Share::default());
        Ok(Some(GuestCensus {
            placement: match guest.placement {
                abi::GUEST_REPLICATED => TablePlacement::Replicated,
                node => node.try_into().map(Node).map(TablePlacement::On).unwrap_or_default(),
            },
            shares: shares
                .map(|(node, abi::Share { tables, roots, vcpus })| NodeShare {
                    node,
                    tables,
                    roots,
                    vcpus,
                })
                .collect(),
            trades: Trades {
                done: guest.traded,
                refused: guest.refused,
                throttled: guest.throttled,
                malformed: guest.malformed,
            },
        }))
    }
}
