//! The processes of one run: who they are, how they meet, and how they end together.

mod deal;
mod place;
mod rendezvous;
mod sockets;
mod team;
mod watch;
mod wire;

pub(crate) use self::deal::{Deal, global_batches, micro_batch_of};
pub use self::place::Place;
pub(crate) use self::team::Team;
pub use self::watch::Report;
