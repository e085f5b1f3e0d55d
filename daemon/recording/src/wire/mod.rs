//! Converts between the daemon's types and the wire types that a recording stores.

mod format;

use std::ops::Range;
use std::time::Duration;

use hugepaged_types::{Node, NodeSet};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) trait Wire {
    type Stored: Serialize + DeserializeOwned;

    fn store(&self) -> Self::Stored;
    fn load(stored: Self::Stored) -> Self;
}

/// Implements [`Wire`], given the stored type and the conversions to it and from it.
macro_rules! wire {
    (<$($inner:ident),*> $type:ty as $stored:ty, $store:expr, $load:expr) => {
        impl<$($inner: Wire),*> Wire for $type {
            type Stored = $stored;

            fn store(&self) -> $stored {
                let store: fn(&Self) -> $stored = $store;
                store(self)
            }

            fn load(stored: $stored) -> Self {
                let load: fn($stored) -> Self = $load;
                load(stored)
            }
        }
    };
}
use wire;

/// Declares a wire type for each struct or enum listed, and implements [`Wire`] with it.
///
/// Both conversions are exhaustive, so a new field or variant does not compile until it is listed.
/// The fields of a tuple variant are listed with names, which only the conversions use.
macro_rules! wire_types {
    () => {};
    (struct $name:ident($inner:ty); $($rest:tt)*) => {
        wire!(<> $name as <$inner as Wire>::Stored, |it| it.0.store(), |it| Self(Wire::load(it)));
        wire_types!($($rest)*);
    };
    (struct $name:ident { $($(#[$attr:meta])* $field:ident: $type:ty),* $(,)? } $($rest:tt)*) => {
        const _: () = {
            #[derive(serde::Serialize, serde::Deserialize)]
            pub(crate) struct Mirror { $($(#[$attr])* $field: <$type as Wire>::Stored),* }

            impl Wire for $name {
                type Stored = Mirror;

                fn store(&self) -> Mirror {
                    let Self { $($field),* } = self;
                    Mirror { $($field: <$type>::store($field)),* }
                }

                fn load(stored: Mirror) -> Self {
                    Self { $($field: <$type>::load(stored.$field)),* }
                }
            }
        };
        wire_types!($($rest)*);
    };
    (enum $name:ident { $(
        $tag:literal $variant:ident
        $(($($item:ident: $item_type:ty),*))?
        $({ $($(#[$attr:meta])* $field:ident: $type:ty),* })?
    ),* $(,)? } $($rest:tt)*) => {
        const _: () = {
            #[derive(serde::Serialize, serde::Deserialize)]
            pub(crate) enum Mirror { $(
                #[serde(rename = $tag)]
                $variant
                $(($(<$item_type as Wire>::Stored),*))?
                $({ $($(#[$attr])* $field: <$type as Wire>::Stored),* })?
            ),* }

            impl Wire for $name {
                type Stored = Mirror;

                fn store(&self) -> Mirror {
                    match self { $(
                        Self::$variant $(($($item),*))? $({ $($field),* })? => Mirror::$variant
                            $(($(<$item_type>::store($item)),*))?
                            $({ $($field: <$type>::store($field)),* })?
                    ),* }
                }

                fn load(stored: Mirror) -> Self {
                    match stored { $(
                        Mirror::$variant $(($($item),*))? $({ $($field),* })? => Self::$variant
                            $(($(<$item_type>::load($item)),*))?
                            $({ $($field: <$type>::load($field)),* })?
                    ),* }
                }
            }
        };
        wire_types!($($rest)*);
    };
}
use wire_types;

macro_rules! stored_as_is {
    ($($type:ty),*) => { $(wire!(<> $type as Self, Self::clone, |it| it);)* };
}
stored_as_is!(bool, u8, u16, u32, u64, usize, i32, [u64; 8], String, Duration);

// A set of nodes is stored as a mask, with one bit for each.
wire!(<> NodeSet as u64,
    |set| set.nodes().map(|node| 1 << node.0).sum(),
    |mask| (0..64).filter(|bit| mask & (1 << bit) != 0).map(Node).collect());
wire!(<T> Vec<T> as Vec<T::Stored>,
    |it| it.iter().map(T::store).collect(),
    |it| it.into_iter().map(T::load).collect());
wire!(<T> Option<T> as Option<T::Stored>, |it| it.as_ref().map(T::store), |it| it.map(T::load));
wire!(<T, E> Result<T, E> as Result<T::Stored, E::Stored>,
    |it| it.as_ref().map(T::store).map_err(E::store),
    |it| it.map(T::load).map_err(E::load));
wire!(<T> Range<T> as Range<T::Stored>,
    |it| it.start.store()..it.end.store(),
    |it| T::load(it.start)..T::load(it.end));
wire!(<T> [T; 2] as [T::Stored; 2], |it| it.each_ref().map(T::store), |it| it.map(T::load));
wire!(<A, B> (A, B) as (A::Stored, B::Stored),
    |(a, b)| (a.store(), b.store()),
    |(a, b)| (A::load(a), B::load(b)));
