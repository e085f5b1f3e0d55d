//! Enums whose variants each have a public name and a meaning for people.

macro_rules! named_states {
    ($states:ident: $($variant:ident $name:literal $meaning:literal)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum $states {
            $(#[doc = $meaning] $variant,)*
        }

        impl $states {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// Part of the public interface.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            pub const fn meaning(self) -> &'static str {
                match self {
                    $(Self::$variant => $meaning,)*
                }
            }
        }
    };
}

pub(crate) use named_states;
