//! The fields of a config that are one of a few words.

use std::str::FromStr;

use schemars::JsonSchema;
use serde::Serialize;

use crate::InvalidValue;
use crate::units::from_scalar;

/// An enum that is written as one of a few words, in any letter case.
macro_rules! keywords {
    ($(#[$meta:meta])* $vis:vis enum $name:ident {
        $($(#[$variant_meta:meta])* $variant:ident = $word:literal),* $(,)?
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
        $vis enum $name {
            $($(#[$variant_meta])* #[serde(rename = $word)] $variant),*
        }

        impl FromStr for $name {
            type Err = InvalidValue;

            fn from_str(text: &str) -> Result<Self, InvalidValue> {
                $(if text.eq_ignore_ascii_case($word) {
                    return Ok(Self::$variant);
                })*
                let words = [$($word),*].join(", ");
                Err(InvalidValue::new(text, format!("is not one of {words}")))
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(match self { $(Self::$variant => $word),* })
            }
        }

        from_scalar!($name);
    };
}

keywords! {
    /// The length of a GPU's time slice.
    #[derive(JsonSchema)]
    pub enum Interval {
        #[default]
        Default = "Default",
        Short = "Short",
        Medium = "Medium",
        Long = "Long",
    }
}

keywords! {
    /// Which claims may share an MPS daemon.
    pub enum Scope {
        Claim = "Claim",
        #[default]
        Namespace = "Namespace",
        Cluster = "Cluster",
    }
}

keywords! {
    #[derive(JsonSchema)]
    pub enum Policy {
        #[default]
        LeastFragmented = "LeastFragmented",
        Binpack = "Binpack",
        Spread = "Spread",
    }
}
