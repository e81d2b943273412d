//! What the sandbox's guard and the runner must agree on: which files of a workspace are protected or
//! masked, and the journal of what a run did to the rest.

mod defaults;
pub mod detect;
pub mod git_config;
pub mod git_index;
pub mod journal;
pub mod mask;
mod rules;
pub mod survey;
pub mod tree;

pub use self::{
    defaults::{is_build_script, is_output_folder, may_be_output_folder},
    rules::{Class, Effect, Rules, is_git_folder},
};
