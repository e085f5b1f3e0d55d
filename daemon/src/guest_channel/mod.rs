//! The channel by which a guest's daemon tells its host's where the guest's page tables are, and
//! learns where its vCPUs are.

mod downlink;
mod protocol;
mod uplink;

pub use downlink::{Downlink, Received};
pub use protocol::GuestMessage;
pub use uplink::Uplink;
