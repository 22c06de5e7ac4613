//! SigLIP's image encoder.

use crate::family::Family;
use crate::tower::{self, Kind};

pub const FAMILY: Family = Family::new(&["siglip", "siglip_vision_model"], None, |config| {
    tower::read_alone(config, Kind::Siglip)
});
