//! Releases: what one is, how it earns an alias's traffic, and on what evidence.

mod alias;
mod change;
mod evidence;
mod growth;
mod manifest;
mod narrow;
mod plan;
mod round;
mod test;

pub use self::{
    alias::{Alias, Entry, Opening, Rollout, Stage},
    change::{Change, Context},
    evidence::{Arm, Evidence, Finding, Report},
    growth::growth,
    manifest::{File, Format, Lineage, MAX_BYTES, MAX_FILES, Manifest, check_name},
    plan::{Gate, Metric, Plan, Step},
    round::Round,
    test::{Counts, Verdict},
};
