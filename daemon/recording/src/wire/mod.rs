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

/// Declares a wire type for each struct or enum listed, and implements [`Wire`] with it.
///
/// Both conversions are exhaustive, so a new field or variant does not compile until it is listed.
/// The fields of a tuple variant are listed with names, which only the conversions use.
macro_rules! wire_types {
    () => {};
    (struct $name:ident($inner:ty); $($rest:tt)*) => {
        impl Wire for $name {
            type Stored = <$inner as Wire>::Stored;

            fn store(&self) -> Self::Stored {
                <$inner>::store(&self.0)
            }

            fn load(stored: Self::Stored) -> Self {
                Self(<$inner>::load(stored))
            }
        }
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
    ($($type:ty),*) => { $(
        impl Wire for $type {
            type Stored = Self;

            fn store(&self) -> Self {
                self.to_owned()
            }

            fn load(stored: Self) -> Self {
                stored
            }
        }
    )* };
}
stored_as_is!(bool, u8, u16, u32, u64, usize, i32, [u64; 8], String, Duration);

/// Stored as a mask with one bit for each node.
impl Wire for NodeSet {
    type Stored = u64;

    fn store(&self) -> u64 {
        self.nodes().map(|node| 1 << node.0).sum()
    }

    fn load(mask: u64) -> Self {
        (0..64).filter(|bit| mask & (1 << bit) != 0).map(Node).collect()
    }
}

impl<T: Wire> Wire for Vec<T> {
    type Stored = Vec<T::Stored>;

    fn store(&self) -> Self::Stored {
        self.iter().map(T::store).collect()
    }

    fn load(stored: Self::Stored) -> Self {
        stored.into_iter().map(T::load).collect()
    }
}

impl<T: Wire> Wire for Option<T> {
    type Stored = Option<T::Stored>;

    fn store(&self) -> Self::Stored {
        self.as_ref().map(T::store)
    }

    fn load(stored: Self::Stored) -> Self {
        stored.map(T::load)
    }
}

impl<T: Wire, E: Wire> Wire for Result<T, E> {
    type Stored = Result<T::Stored, E::Stored>;

    fn store(&self) -> Self::Stored {
        self.as_ref().map(T::store).map_err(E::store)
    }

    fn load(stored: Self::Stored) -> Self {
        stored.map(T::load).map_err(E::load)
    }
}

impl<T: Wire> Wire for Range<T> {
    type Stored = Range<T::Stored>;

    fn store(&self) -> Self::Stored {
        self.start.store()..self.end.store()
    }

    fn load(stored: Self::Stored) -> Self {
        T::load(stored.start)..T::load(stored.end)
    }
}

impl<T: Wire> Wire for [T; 2] {
    type Stored = [T::Stored; 2];

    fn store(&self) -> Self::Stored {
        self.each_ref().map(T::store)
    }

    fn load(stored: Self::Stored) -> Self {
        stored.map(T::load)
    }
}

impl<A: Wire, B: Wire> Wire for (A, B) {
    type Stored = (A::Stored, B::Stored);

    fn store(&self) -> Self::Stored {
        (self.0.store(), self.1.store())
    }

    fn load((a, b): Self::Stored) -> Self {
        (A::load(a), B::load(b))
    }
}
