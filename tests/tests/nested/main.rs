//! Virtual machines: QEMU with KVM inside the lab, and a daemon on either side. `tests/vm/suites`
//! has the command.

mod channel;
mod machine;
mod ram;
mod replicas;
mod second_level;
mod tables;
mod trade;
