//! What runs did to their workspaces: seeing it, applying it, undoing it, and what is kept for that.

mod diff;
mod kept;
mod undo;

use std::{env, path::Path, time::Duration};

use anyhow::{Context, Result, bail};
use redoubt_chassis::within;
use redoubt_model::text::inert;
use redoubt_proto::RunRequest;
use tonic::Code;

pub use self::{diff::diff, kept::kept, undo::undo};
use crate::client::{Client, Runner};

/// Every file is read.
const CALL_LIMIT: Duration = Duration::from_secs(600);
const NO_RUNNER: &str = "no runner is known; see `redoubt status`";
/// Of the names in one line.
const MAX_NAMED: usize = 8;

/// Asks each runner in turn, since a workspace outlasts its runner's memory of the run.
async fn at_its_runner<T, F>(
    client: &Client,
    call: impl Fn(Runner) -> Result<F>,
) -> Result<(Runner, T)>
where
    F: Future<Output = Result<tonic::Response<T>, tonic::Status>>,
{
    let mut failure: Option<tonic::Status> = None;
    for runner in client.runners().await.iter().map(|it| client.runner(it)) {
        match within(CALL_LIMIT, call(runner.clone())?).await {
            Ok(answer) => return Ok((runner, answer)),
            Err(status) => {
                failure = failure.filter(|it| it.code() != Code::NotFound).or(Some(status))
            }
        }
    }
    match failure {
        Some(status) => Err(status.into()),
        None => bail!(NO_RUNNER),
    }
}

fn paths_request(run: &str, paths: Vec<String>) -> Result<RunRequest> {
    let here = env::current_dir().ok().and_then(|here| here.to_str().map(str::to_owned));
    // Without it, the runner would take a path from the workspace, and so for another file.
    let working_directory = match paths.iter().any(|path| Path::new(path).is_relative()) {
        true => here.context("the working directory is gone or not UTF-8; give absolute paths")?,
        false => here.unwrap_or_default(),
    };
    Ok(RunRequest { run: run.to_owned(), paths, working_directory })
}

/// The first of `names`, and how many more there are of `total`.
pub fn named(names: &[String], total: usize) -> String {
    let shown = Vec::from_iter(names.iter().take(MAX_NAMED).map(|name| inert(name)));
    match total.saturating_sub(shown.len()) {
        0 => shown.join(", "),
        more if shown.is_empty() => more.to_string(),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// A path as one word of a command that is to be given in the working directory.
pub fn as_argument(path: &Path) -> String {
    argument_from(env::current_dir().ok().as_deref(), path)
}

/// The argument that asks for git's own files.
fn git_folder(workspace: &str) -> String {
    as_argument(&Path::new(workspace).join(".git"))
}

fn argument_from(here: Option<&Path>, path: &Path) -> String {
    let path = here.and_then(|here| path.strip_prefix(here).ok()).unwrap_or(path);
    // Before the quoting, which must have the last word on what a shell makes of it.
    let word = inert(&path.to_string_lossy());
    let word = if word.is_empty() || word.starts_with('-') { format!("./{word}") } else { word };
    shlex::try_quote(&word).map(|quoted| quoted.into_owned()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_one_word_from_where_the_user_stands() {
        let word = |path: &str| argument_from(Some(Path::new("/work/sub")), Path::new(path));
        assert_eq!(word("/work/sub/Makefile"), "Makefile");
        assert_eq!(word("/work/Makefile"), "/work/Makefile");
        assert_eq!(word("/work/sub/--apply"), "./--apply");
        assert_eq!(word("/work/sub/a $(b)"), "'a $(b)'");
        assert!(!word("/work/sub/a\n\x1b").contains(['\n', '\x1b']));
    }

    #[test]
    fn a_long_list_says_how_much_is_left_out() {
        let names = ["a".to_owned(), "b\n".to_owned()];
        assert_eq!(named(&names, 2), "a, b\\n");
        assert_eq!(named(&names, 5), "a, b\\n and 3 more");
    }
}
