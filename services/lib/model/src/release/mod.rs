//! Releases: what one is, how it earns an alias's traffic, and on what evidence.

mod alias;
mod evidence;
mod growth;
mod manifest;
mod narrow;
mod plan;
mod round;
mod test;

pub use self::{
    alias::{Alias, Change, Context, Entry, Opening, Rollout, Stage},
    evidence::{Arm, Evidence, Finding, Report},
    growth::growth,
    manifest::{File, Format, Lineage, MAX_BYTES, MAX_FILES, Manifest, check_name},
    plan::{Gate, Metric, Plan, Step},
    round::Round,
    test::{Counts, Verdict},
};
