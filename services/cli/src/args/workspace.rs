//! What runs did to their workspaces.

use clap::{Args, Subcommand, builder::NonEmptyStringValueParser};

#[derive(Args)]
pub struct DiffArgs {
    pub run: String,
    /// Only these files or folders
    #[arg(value_name = "PATH", value_parser = NonEmptyStringValueParser::new())]
    pub paths: Vec<String>,
    /// Ask to write what is held back to the workspace, and do so once that is approved
    #[arg(long, conflicts_with = "discard")]
    pub apply: bool,
    /// Throw away all that is held back
    #[arg(long, conflicts_with = "paths")]
    pub discard: bool,
}

#[derive(Args)]
pub struct UndoArgs {
    pub run: String,
    /// Only these files or folders. Git's own files are left unless one of these names them
    #[arg(value_name = "PATH", value_parser = NonEmptyStringValueParser::new())]
    pub paths: Vec<String>,
}

#[derive(Subcommand)]
pub enum KeptCommand {
    /// List what every runner keeps, with its size
    List,
    /// Remove for good. A run can then be neither undone nor applied
    Remove {
        /// A run's id, or home:NAME
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
    },
}
