//! Signed releases, and the aliases whose tasks they earn.

mod aliases;
mod candidates;
mod change;
mod climb;
mod controller;
mod packages;
mod pruning;
mod routing;
mod service;
mod status;

pub use self::{
    aliases::{Known, Stored},
    controller::Reports,
    routing::{Choice, Routed},
};
