//! LoRA adapters as the `peft` library stores them.

mod layout;
mod reader;
mod settling;

pub use self::layout::{Layout, PREFIX};
pub use self::reader::{StoredAdapter, TENSORS};
pub use self::settling::settle;
