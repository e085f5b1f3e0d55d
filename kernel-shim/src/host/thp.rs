//! The host's transparent huge page settings, which we read and never write.

use std::path::Path;

use hugepaged_types::{Bytes, Named};
use strum::{IntoStaticStr, VariantArray};

use crate::parse::read_text;
use crate::{Error, Result};

const FOLDER: &str = "sys/kernel/mm/transparent_hugepage";

#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum ThpMode {
    Always,
    Madvise,
    Never,
}

impl ThpMode {
    /// The mode for 2 MiB pages, which have a switch of their own from Linux 6.8 on.
    pub fn read(root: &Path) -> Result<Self> {
        let selected = |path: &Path| {
            let text = read_text(path)?;
            let is_selected = |mode: &Self| text.contains(&format!("[{}]", mode.name()));
            Self::VARIANTS
                .iter()
                .copied()
                .find(is_selected)
                .ok_or_else(|| Error::format(path, "mode"))
        };
        let folder = root.join(FOLDER);
        selected(&folder.join("hugepages-2048kB/enabled"))
            .or_else(|_| selected(&folder.join("enabled")))
    }
}

/// Refuses a machine on which our budgets and page-table walks would be wrong.
pub fn require_supported(root: &Path, architecture: &str) -> Result<()> {
    if architecture != "x86_64" {
        return Err(Error::Unsupported(format!(
            "only x86-64 is supported, and this is {architecture}"
        )));
    }
    let path = root.join(FOLDER).join("hpage_pmd_size");
    let size = match read_text(&path) {
        Err(error) if error.is_not_found() => Err(Error::Unsupported(format!(
            "this kernel has no transparent huge pages (CONFIG_TRANSPARENT_HUGEPAGE): {error}"
        ))),
        text => text?.trim().parse().map(Bytes).map_err(|_| Error::format(&path, "size")),
    }?;
    if size != Bytes::REGION {
        return Err(Error::Unsupported(format!(
            "only 2 MiB huge pages are supported, and this kernel's are {size}"
        )));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::parse::fixture;

    #[test]
    fn the_switch_for_2_mib_pages_overrides_the_global_one() {
        let mode = |own: &str| {
            let root = fixture(&[
                (&format!("{FOLDER}/enabled"), "[always] madvise never\n"),
                (&format!("{FOLDER}/hugepages-2048kB/enabled"), own),
            ]);
            ThpMode::read(root.path()).unwrap()
        };
        assert_eq!(mode("always [inherit] madvise never\n"), ThpMode::Always);
        assert_eq!(mode("always inherit madvise [never]\n"), ThpMode::Never);
    }

    #[test]
    fn other_page_sizes_and_cpus_are_refused() {
        let refusal = |size: &str, architecture| {
            let root = fixture(&[(&format!("{FOLDER}/hpage_pmd_size"), size)]);
            require_supported(root.path(), architecture).err().map(|error| error.to_string())
        };
        assert_eq!(refusal("2097152\n", "x86_64"), None);
        assert!(refusal("536870912\n", "x86_64").unwrap().contains("512 MiB"));
        assert!(refusal("2097152\n", "aarch64").unwrap().contains("aarch64"));
    }
}
