//! Enums whose variants each have a public name and a meaning for people, declared one to a line.

macro_rules! named_states {
    ($states:ident: $($variant:ident $name:literal $meaning:literal)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        #[derive(strum::IntoStaticStr, strum::VariantArray)]
        pub enum $states {
            $(#[doc = $meaning] #[strum(serialize = $name)] $variant,)*
        }

        impl $states {
            pub const fn meaning(self) -> &'static str {
                match self {
                    $(Self::$variant => $meaning,)*
                }
            }
        }
    };
}

pub(crate) use named_states;
