//! Virtual machines: the settings of a host that defeat what the daemon does for them, and a guest's
//! port.

use hugepaged_config::Config;

use super::findings::Findings;
use super::findings::Level::{Note, Warning};
use super::root::Root;

/// What a command line of QEMU may hold, what follows from that, and what to do.
const OPTIONS: [(&[&str], &str, &str); 2] = [
    (
        &["memory-backend-memfd", "memory-backend-file", "-mem-path"],
        "has shared or file-backed RAM, which gets no 1 GiB page and cannot be traded",
        "use memory-backend-ram, unless it needs vhost-user, virtiofs or hugetlb",
    ),
    (
        &["vfio-pci"],
        "has a VFIO device, which pins all its RAM",
        "give it huge pages from the start: its RAM cannot move afterwards",
    ),
];

pub(super) fn check(root: &Root<'_>, config: &Config, findings: &mut Findings) {
    if let Some(port) = &config.hypervisor_port {
        if root.0.join(port.strip_prefix("/").unwrap_or(port)).exists() {
            findings.ok("guests", format!("the port to the host is {}", port.display()));
        } else {
            let found = format!("hypervisor.port is {}, which does not exist", port.display());
            findings.add(Warning, "guests", found, "add a virtserialport to this virtual machine");
        }
    }

    let is_qemu = |process: &_| root.text(process).is_some_and(|name| name.starts_with("qemu-"));
    let processes = root.list("proc").into_iter().filter(|process| is_qemu(&process.join("comm")));
    let machines: Vec<_> =
        processes.filter_map(|p| Some((root.text(p.join("cmdline"))?, p))).collect();
    if machines.is_empty() {
        return;
    }
    findings.ok("guests", format!("virtual machines of QEMU: {}", machines.len()));
    let nested_paging =
        ["kvm_intel/parameters/ept", "kvm_amd/parameters/npt", "kvm/parameters/tdp_mmu"];
    for switch in nested_paging.map(|name| format!("sys/module/{name}")) {
        if matches!(root.text(&switch).as_deref(), Some("N" | "0")) {
            let found = format!("/{switch} is off, so second-level tables cannot be placed");
            findings.add(Note, "guests", found, "load KVM's modules with their defaults");
        }
    }
    for (cmdline, process) in machines {
        let name = format!("QEMU {}", process.file_name().unwrap_or_default().display());
        // Private /dev/zero is anonymous memory.
        let arguments =
            cmdline.split('\0').filter(|it| !it.contains("/dev/zero") || it.contains("share=on"));
        for (words, effect, advice) in OPTIONS {
            if arguments.clone().any(|it| words.iter().any(|word| it.contains(word))) {
                findings.add(Note, "guests", format!("{name} {effect}"), advice);
            }
        }
        let Some(socket) = config.guest_socket.as_ref().and_then(|path| path.to_str()) else {
            continue;
        };
        if cmdline.split('\0').any(|word| word.contains(socket) && !word.contains("reconnect")) {
            let found =
                format!("{name} connects to guests.listen only once, too early to be known");
            findings.add(Warning, "guests", found, "add reconnect=1 to that chardev");
        }
        let merges =
            root.number("sys/kernel/mm/ksm/run") == Some(1) && !cmdline.contains("merge=off");
        if merges && cmdline.contains(socket) {
            let found = format!("KSM may split the huge pages that hold the page tables of {name}");
            findings.add(Note, "guests", found, "start it with -machine mem-merge=off");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::on_fixture;

    #[test]
    fn each_setting_that_defeats_the_daemon_is_named_with_its_machine() {
        let config = "guests.listen = '/run/g.sock'\nhypervisor.port = '/dev/absent'";
        let config = Config::parse("test", config).unwrap();
        let found = on_fixture(
            &[
                ("sys/module/kvm_amd/parameters/npt", "N"),
                ("sys/kernel/mm/ksm/run", "1"),
                ("proc/7/comm", "qemu-system-x86"),
                ("proc/7/cmdline", "qemu\0mem-merge=off\0socket,path=/run/g.sock,reconnect=1"),
                ("proc/8/comm", "qemu-kvm"),
                ("proc/8/cmdline", "qemu\0memory-backend-memfd,id=m\0socket,path=/run/g.sock"),
                ("proc/6/comm", "qemu-kvm"),
                ("proc/6/cmdline", "qemu\0memory-backend-file,mem-path=/dev/zero,align=1G"),
                ("proc/9/comm", "less"),
                ("proc/9/cmdline", "less\0vfio-pci"),
            ],
            |root, findings| check(root, &config, findings),
        );
        let expected = ["/dev/absent", "npt is off", "8 has shared", "8 connects", "of QEMU 8"];
        assert_eq!(found.len(), expected.len(), "{found:?}");
        assert!(
            found.iter().zip(expected).all(|((.., text), words)| text.contains(words)),
            "{found:?}"
        );
    }
}
