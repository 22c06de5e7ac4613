//! CLIP's image encoder.

use crate::family::Family;
use crate::tower::{self, Kind};

pub const FAMILY: Family = Family::new(&["clip", "clip_vision_model"], None, |config| {
    tower::read_alone(config, Kind::Clip)
});
