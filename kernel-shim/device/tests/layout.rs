//! Holds `mmshim.h` and `abi.rs` to the same names, sizes, offsets and values.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs;
use std::mem::offset_of;
use std::process::Command;

use hugepaged_mmshim::abi::{self, Status};

const HEADER: &str = include_str!("../../abi/mmshim.h");

/// A name that the header declares, and a C condition that holds if Rust agrees about it.
struct Claim {
    name: String,
    condition: String,
}

trait CType {
    fn c_type() -> String;
}

macro_rules! c_types {
    ($($rust:ty => $c:literal),*) => {$(
        impl CType for $rust {
            fn c_type() -> String {
                $c.into()
            }
        }
    )*};
}

c_types!(u8 => "__u8", u16 => "__u16", u32 => "__u32", u64 => "__u64");
c_types!(i16 => "__s16", i32 => "__s32");

impl<T: CType, const N: usize> CType for [T; N] {
    fn c_type() -> String {
        format!("{}[{N}]", T::c_type())
    }
}

impl CType for abi::Item {
    fn c_type() -> String {
        "struct mmshim_item".into()
    }
}

fn field<T: CType>(structure: &str, field: &str, offset: usize, _value: T) -> Claim {
    let condition = format!(
        "__builtin_offsetof(struct {structure}, {field}) == {offset} && \
         __builtin_types_compatible_p(__typeof__(((struct {structure} *)0)->{field}), {})",
        T::c_type()
    );
    Claim { name: format!("{structure}.{field}"), condition }
}

fn structure<T>(name: &str) -> Claim {
    let (size, alignment) = (size_of::<T>(), align_of::<T>());
    let condition =
        format!("sizeof(struct {name}) == {size} && _Alignof(struct {name}) == {alignment}");
    Claim { name: name.into(), condition }
}

fn constant(name: &str, value: impl Into<i128>) -> Claim {
    Claim {
        name: format!("MMSHIM_{name}"),
        condition: format!("MMSHIM_{name} == {}", value.into()),
    }
}

macro_rules! structures {
    ($($rust:ident { $($field:ident)* })*) => {{
        let mut claims = Vec::new();
        $(
            let name = format!("mmshim_{}", stringify!($rust).to_lowercase());
            // Without `..`, so that a field that only Rust has does not compile.
            let abi::$rust { $($field),* } = Default::default();
            claims.push(structure::<abi::$rust>(&name));
            $(claims.push(field(&name, stringify!($field), offset_of!(abi::$rust, $field), $field));)*
        )*
        claims
    }};
}

macro_rules! constants {
    ($($name:ident)*) => { [$(constant(stringify!($name), abi::$name)),*] };
}

fn statuses() -> impl Iterator<Item = Claim> {
    (0..=u16::MAX).filter(|&code| Status::from(code) != Status::Unknown(code)).map(|code| {
        let mut name = String::new();
        for letter in
            format!("{:?}", Status::from(code)).replace("NoHugePage", "Nohugepage").chars()
        {
            if letter.is_uppercase() && !name.is_empty() {
                name.push('_');
            }
            name.push(letter.to_ascii_uppercase());
        }
        constant(&name, code)
    })
}

fn claims() -> Vec<Claim> {
    let mut claims = structures! {
        Info { size flags abi_version max_items capabilities nr_gigabytes }
        Region {
            addr present accessed edges shared swapped zero flags node page_shift reserved lazy_free
        }
        Scan { size flags pidfd item_size items nr_items nr_done start end next }
        Table { addr level flags node count children }
        Tables {
            size flags pidfd item_size items nr_items nr_done start end next
            histograms nr_nodes reserved
        }
        Migration { addr level reserved node status moved }
        Item { addr max_holes max_shared status pages }
        Batch { size flags pidfd item_size items nr_items nr_done }
        Run { addr frame pages flags node }
        Move {
            addr frame nr_pages status in_place moved exchanged displaced evicted
            pinned unmovable busy shared occupied reserved
        }
        Placement { item frame }
        Gigabyte { free movable unmovable node held free_blocks huge_blocks clean flags spoilt }
        Frames { size flags first item_size items nr_items nr_done }
        Govern { size flags pidfd blocks }
        Evacuate {
            size flags start end targets nr_targets max_copied copied dropped held status reserved
        }
        Blocks { size flags start end max_blocks held zeroed }
        Reserve { size flags node blocks max_zeroed held zeroed reserved }
        Resize { size flags node blocks }
        Pooled { frame node free }
        Replica { node tables faults flushes borrowed }
        Replicate {
            size flags pidfd item_size items nr_items nr_done cpus nr_cpus max_tables next
            status reserved
        }
        Scrub { size flags next max_blocks blocks cleared reserved }
        Pair { from to }
        Share { tables roots vcpus }
        Guest {
            size flags pidfd item_size items nr_items nr_done placement credit
            traded refused throttled malformed
        }
    };
    claims.extend(constants! {
        ABI_VERSION
        CAP_SCAN CAP_PROMOTE CAP_DEMOTE CAP_FRAMES CAP_GOVERN CAP_RESERVE CAP_GIGANTIC
        SCAN_ACCESSED SCAN_CLEAR SCAN_ZEROES
        REGION_KSM REGION_NOHUGEPAGE REGION_GROWSDOWN REGION_USERFAULTFD REGION_READ_ONLY
        REGION_LOCKED REGION_EXECUTABLE REGION_HEAD REGION_GIGANTIC
        PROMOTE_NO_RECLAIM EVACUATE_DROP_CLEAN GIGABYTE_MAPPED
        GOVERN_NO_KHUGEPAGED GOVERN_FAULT_HUGE GOVERN_FAULT_BASE GOVERN_FAULT_GIGANTIC
        IOC_MAGIC IOC_INFO IOC_SCAN IOC_PROMOTE IOC_DEMOTE IOC_FRAMES IOC_GOVERN
        IOC_EVACUATE IOC_ZERO IOC_RELEASE IOC_RESERVE IOC_PLACE IOC_ATTACH IOC_DETACH
        CAP_MOVE RUN_SHARED PLACE_CLAIM MOVE_EXCHANGE MOVE_EXCHANGE_OWN MOVE_EVICT IOC_MOVE IOC_RUNS
    });
    claims.extend(constants! {
        CAP_TABLES IOC_CENSUS IOC_MIGRATE_TABLES TABLE_UNMOVABLE TABLE_GIGANTIC
        LEVEL_DEPOSIT LEVEL_PTE LEVEL_PMD LEVEL_PUD LEVEL_P4D LEVEL_PGD
    });
    claims.extend(constants! {
        CAP_TABLE_POOL GOVERN_POOL_TABLES TABLE_POOLED MIGRATE_TO_POOL IOC_RESIZE_POOL IOC_LIST_POOL
        CAP_LAZY_FREE CAP_LIMIT_FAULTS GOVERN_LIMIT_FAULTS
        CAP_SCRUB IOC_SCRUB PLACE_TRADE EVACUATE_TRADE HC_TRADE MAX_TRADES
        CAP_GUESTS IOC_GUEST GUEST_NODES GUEST_ANYWHERE GUEST_REPLICATED GUEST_PLACE GUEST_GRANT
    });
    claims.extend(constants! {
        CAP_REPLICATE IOC_REPLICATE REPLICATE_START REPLICATE_FILL REPLICATE_STOP
        MAX_GROUPS NO_GROUP FROM_POOL POOL_GROUPS
    });
    claims.extend(statuses());
    claims
}

fn header_without_comments() -> String {
    let mut pieces = HEADER.split("/*");
    let first = pieces.next().unwrap().to_owned();
    pieces.fold(first, |code, piece| code + piece.split_once("*/").unwrap().1)
}

fn identifiers(code: &str) -> impl Iterator<Item = &str> {
    code.split(|letter: char| !letter.is_alphanumeric() && letter != '_')
        .filter(|word| !word.is_empty())
}

fn declared_names() -> BTreeSet<String> {
    let code = header_without_comments();
    let constants = identifiers(&code).filter(|word| word.starts_with("MMSHIM_"));
    let mut names: BTreeSet<_> = constants.map(String::from).collect();
    for definition in code.split("\nstruct ").skip(1) {
        let (structure, rest) = definition.split_once(" {").unwrap();
        names.insert(structure.into());
        for declaration in rest.split_once("\n}").unwrap().0.split([';', ',']) {
            let before_length = declaration.split('[').next().unwrap();
            let field = identifiers(before_length).last();
            names.extend(field.map(|field| format!("{structure}.{field}")));
        }
    }
    names
}

#[test]
fn rust_has_every_name_in_the_header() {
    let mirrored: BTreeSet<_> = claims().into_iter().map(|claim| claim.name).collect();
    let declared = declared_names();
    let one_sided: Vec<_> = declared.symmetric_difference(&mirrored).collect();
    assert!(one_sided.is_empty(), "only one side has {one_sided:?}");
}

#[test]
fn the_c_compiler_agrees_with_rust() {
    let mut source = HEADER.to_owned();
    for Claim { name, condition } in claims() {
        writeln!(source, "_Static_assert({condition}, \"{name} differs\");").unwrap();
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("layout.c");
    fs::write(&path, source).unwrap();
    let options = ["-fsyntax-only", "-Wall", "-Wpadded", "-Werror"];
    let output = Command::new("cc").args(options).arg(path).output().expect("cannot run cc");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
