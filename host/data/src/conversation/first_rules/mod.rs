//! How records are read for plans without `data.rules`, so that their runs resume on the same data.

mod fields;
mod messages;

pub(super) use messages::read;
