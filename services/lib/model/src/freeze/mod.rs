//! The state machines behind a freeze. `tests/simulation/` runs them under faults.

mod enforcement;
mod order;
mod report;
mod set;

pub use enforcement::{Enforcement, Verdict, majority};
pub use order::{Action, Order, OrderId, Terms};
pub use report::{Confirmation, Reply, StepReport, counts_as_stopped_after, steps};
pub use set::{Difference, OrderSet};
