//! Generates the types and constants of `mmshim.h`, under Rust's names and without the prefix.

use std::env;
use std::path::PathBuf;

use bindgen::callbacks::{DeriveInfo, EnumVariantValue, IntKind, ItemInfo, ParseCallbacks};
use heck::ToUpperCamelCase;

#[derive(Debug)]
struct Naming;

impl ParseCallbacks for Naming {
    fn item_name(&self, item: ItemInfo<'_>) -> Option<String> {
        let of_type = item.name.strip_prefix("mmshim_").map(str::to_upper_camel_case);
        of_type.or(item.name.strip_prefix("MMSHIM_").map(Into::into))
    }

    fn enum_variant_name(
        &self,
        _: Option<&str>,
        name: &str,
        _: EnumVariantValue,
    ) -> Option<String> {
        Some(name.strip_prefix("MMSHIM_")?.to_upper_camel_case())
    }

    /// A constant has the type of the field that holds it.
    fn int_macro(&self, name: &str, _: i64) -> Option<IntKind> {
        match name.split('_').nth(1)? {
            "CAP" => Some(IntKind::U64),
            "REGION" => Some(IntKind::U16),
            "LEVEL" | "TABLE" | "NO" => Some(IntKind::U8),
            _ => None,
        }
    }

    fn add_derives(&self, item: &DeriveInfo<'_>) -> Vec<String> {
        match item.name {
            "Status" => vec!["strum::FromRepr".into(), "PartialOrd".into(), "Ord".into()],
            _ => vec!["bytemuck::Pod".into(), "bytemuck::Zeroable".into()],
        }
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../abi/mmshim.h");
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    let bindings = bindgen::builder()
        .header("../abi/mmshim.h")
        .allowlist_file("../abi/mmshim.h")
        .rustified_enum("mmshim_status")
        .derive_default(true)
        .derive_eq(true)
        .generate_comments(false)
        // The ioctl numbers are calls of a macro.
        .clang_macro_fallback()
        .clang_macro_fallback_build_dir(&out_dir)
        .parse_callbacks(Box::new(Naming))
        .generate()?;
    Ok(bindings.write_to_file(out_dir.join("abi.rs"))?)
}
