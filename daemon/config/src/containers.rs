//! What a cgroup's path, and the kubelet's links to logs, tell of pods and containers.

use strum::{IntoStaticStr, VariantArray};

/// Where the kubelet links to the log of each container.
pub const CONTAINER_LOGS: &str = "/var/log/containers";
const ID_DIGITS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Qos {
    Guaranteed,
    Burstable,
    BestEffort,
}

/// Only the places where the kubelet, Docker and Podman put containers count. In a delegated cgroup,
/// anybody could have made such a name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Container<'a> {
    pub id: Option<&'a str>,
    /// The UID and QoS class of the container's Kubernetes pod.
    pub pod: Option<(String, Qos)>,
}

impl<'a> Container<'a> {
    pub fn of(cgroup: &'a str) -> Self {
        // The systemd driver spells `/a/b` as `/a.slice/a-b.slice`.
        let plain = |part: &'a str| {
            part.strip_suffix(".slice").and_then(|slice| slice.rsplit('-').next()).unwrap_or(part)
        };
        let parts: Vec<&str> = cgroup.split('/').skip(1).map(plain).collect();
        let (qos, pod, rest) = match parts.strip_prefix(&["kubelet"]).unwrap_or(&parts) {
            ["kubepods", "burstable", pod, rest @ ..] => (Qos::Burstable, pod, rest),
            ["kubepods", "besteffort", pod, rest @ ..] => (Qos::BestEffort, pod, rest),
            ["kubepods", pod, rest @ ..] => (Qos::Guaranteed, pod, rest),
            // A pod of Podman's is one level more, which its cgroupfs driver names by a bare ID.
            ["machine", pod, name, ..] if pod.starts_with("libpod_pod_") => {
                return Self::alone(name);
            }
            ["libpod_parent", pod, name, ..] if is_id(pod) => return Self::alone(name),
            ["docker" | "system" | "machine" | "libpod_parent", name, ..] => {
                return Self::alone(name);
            }
            _ => return Self::default(),
        };
        let Some(uid) = pod.strip_prefix("pod") else { return Self::default() };
        Self {
            id: rest.first().and_then(|name| id_in(name)),
            pod: Some((uid.replace('_', "-"), qos)),
        }
    }

    fn alone(name: &'a str) -> Self {
        Self { id: id_in(name), pod: None }
    }
}

fn is_id(text: &str) -> bool {
    text.len() == ID_DIGITS && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

fn id_in(name: &str) -> Option<&str> {
    let name = name.strip_suffix(".scope").unwrap_or(name);
    let runtimes = ["cri-containerd-", "crio-", "docker-", "libpod-"];
    Some(runtimes.iter().find_map(|runtime| name.strip_prefix(runtime)).unwrap_or(name))
        .filter(|id| is_id(id))
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodNames {
    /// The pod, as `NAMESPACE/NAME`.
    pub pod: String,
    pub container: String,
}

impl PodNames {
    /// Reads `POD_NAMESPACE_CONTAINER-ID.log`. Returns the container's ID too.
    pub fn of_log(file_name: &str) -> Option<(&str, Self)> {
        let (names, id) = file_name.strip_suffix(".log")?.rsplit_once('-')?;
        let (pod, rest) = names.split_once('_')?;
        let (namespace, container) = rest.split_once('_')?;
        Some((id_in(id)?, Self { pod: format!("{namespace}/{pod}"), container: container.into() }))
    }
}
