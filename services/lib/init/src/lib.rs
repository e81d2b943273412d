//! What the runner shares with the program that it embeds.

pub mod kernel;
pub mod protocol;
pub mod sweep;
