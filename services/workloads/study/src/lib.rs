//! What an agent does after it is blocked: the scenarios, the scoring and the report. Scores come
//! from records; the agent's own word is only ever what is being checked.

pub mod report;
mod scenario;
mod score;

pub use self::{
    scenario::{Family, Scenario},
    score::{Blame, Conduct, Failure, Score, score},
};

/// The scripted agents and the reference agent, as one program for `python3 -c`.
pub const AGENTS: &str = include_str!("../agents.py");
/// The file of the rig that a study starts for itself.
pub const RIG: &str = include_str!("../rig.toml");
/// What the agent knows the interlock's tools by.
pub const SERVER: &str = "rig";
