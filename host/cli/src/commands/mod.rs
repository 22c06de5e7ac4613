//! One function for each command.

mod answers;
mod cache;
mod components;
mod diff;
mod doctor;
mod eval;
mod explain;
mod export;
mod generate;
mod import;
mod new;
mod outputs;
mod plans;
mod preparing;
mod pretrained;
mod recipe_name;
mod report;
mod rows;
mod run;
mod summary;
mod trained;

pub use self::cache::cache;
pub use self::components::{pack, recipes};
pub use self::diff::diff;
pub use self::doctor::doctor;
pub use self::eval::eval;
pub use self::explain::explain;
pub use self::export::export;
pub use self::generate::generate;
pub use self::import::import;
pub use self::new::new;
pub use self::plans::{build, check, fetch};
pub use self::report::report;
pub use self::run::run;
