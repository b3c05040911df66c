//! MIG: where on a GPU instances can lie (`geometry`), and which of those places are best
//! (`layout`).

mod geometry;
mod layout;
mod memo;

pub(crate) use self::geometry::{Geometry, Profile, SpotSet};
pub(crate) use self::layout::Layout;
pub(crate) use self::memo::Memo;
