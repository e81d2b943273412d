//! The state machines behind a freeze. `tests/simulation/` runs them under faults.

mod enforcement;
mod freezes;
mod order;
mod parts;
mod pruning;
mod report;
mod set;

pub use enforcement::{BY_TRUST_FILE, Enforcement, Verdict, majority};
pub use freezes::FreezesSoFar;
pub use order::{Action, Order, OrderId, Terms, number_of};
pub use parts::{Difference, Inventory, Listing};
pub use pruning::Remnant;
pub use report::{Confirmation, Reply, StepReport, counts_as_stopped_after, steps};
pub use set::OrderSet;
