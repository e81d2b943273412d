//! What a person is told about files when a run ends.

use std::path::Path;

use redoubt_model::text::inert;
use redoubt_proto::{Ending, FileSummary};
use redoubt_workspace::Rules;

use super::commits::{self, Commit, Findings};
use crate::{
    print::count,
    workspace::{as_argument, named},
};

const MAX_COMMITS: usize = 5;

pub fn lines(ending: &Ending) -> Vec<String> {
    let held_for_review =
        |run: &String| format!("the run's changes are held for review: redoubt diff {run}");
    let Some(files) = &ending.files else {
        return Vec::from_iter(ending.to_review.iter().map(held_for_review));
    };
    let run = ending.to_review.as_ref().unwrap_or(&ending.run);
    let workspace = Path::new(&files.workspace);
    let argument = |path: &String| as_argument(&workspace.join(path));
    let mut lines = Vec::from_iter(changed(files, run));
    if files.held_count > 0 && !files.is_copy {
        let held = named(&files.held, files.held_count as usize);
        lines.push(format!("held back: {held}. To see, apply or discard: redoubt diff {run}"));
    } else if files.held_count > 0 || ending.to_review.is_some() {
        lines.push(held_for_review(run));
    }
    for folder in &files.deleted_repositories {
        lines.push(format!(
            "deleted the repository {}. To put it back: redoubt undo {run}",
            inert(folder)
        ));
    }
    if let Some((folder, _)) = files.deleted_refs.first().and_then(|it| it.split_once("/refs/")) {
        let name = |path: &String| {
            path.split_once("/refs/").map_or(path.clone(), |it| it.1.replacen("heads/", "", 1))
        };
        lines.push(format!(
            "deleted from git: {}. To put git back as it was: redoubt undo {run} {}",
            named(&Vec::from_iter(files.deleted_refs.iter().map(name)), files.deleted_refs.len()),
            argument(&folder.to_owned())
        ));
    }
    if !files.build_scripts.is_empty() {
        lines.push(format!(
            "changed what a build runs: {}. To see how: redoubt diff {run} {}",
            named(&files.build_scripts, files.build_scripts.len()),
            Vec::from_iter(files.build_scripts.iter().map(argument)).join(" ")
        ));
    }
    if !files.masked.is_empty() {
        let (whose, what) =
            if files.masked.len() == 1 { ("its", "file") } else { ("their", "files") };
        lines.push(format!(
            "read with placeholders for {whose} credentials: {}. To show the real {what}: --read {}",
            named(&files.masked, files.masked.len()),
            Vec::from_iter(files.masked.iter().map(argument)).join(" --read ")
        ));
    }
    if !files.repositories.is_empty() {
        let rules = Rules::within(workspace, &files.protect);
        let is_protected = |path: &Path| rules.protects(path);
        lines.extend(commit_lines(&commits::check(workspace, &files.repositories, &is_protected)));
    }
    lines
}

fn changed(files: &FileSummary, run: &str) -> Option<String> {
    if files.changed == 0 {
        return None;
    }
    let them = if files.changed == 1 { "it" } else { "them" };
    let seen = format!(
        "changed {}. To see {them}: redoubt diff {run}",
        count(files.changed as usize, "file")
    );
    let undone = format!("To put {them} back: redoubt undo {run}");
    Some(match files.not_kept {
        0 => format!("{seen}. {undone}"),
        lost if lost < files.changed => {
            format!("{seen}. {undone} ({lost} cannot be put back: too large to keep)")
        }
        lost => format!("{seen} ({lost} cannot be put back: too large to keep)"),
    })
}

fn commit_lines(findings: &Findings) -> Vec<String> {
    let line = |Commit { id, path, repository }: &Commit| {
        let place = repository.as_deref().map(|folder| format!(" -C {}", as_argument(folder)));
        format!(
            "a commit touches the protected path {}. To see it: git{} show {id}",
            inert(&path.to_string_lossy()),
            place.unwrap_or_default()
        )
    };
    let mut lines = Vec::from_iter(findings.commits.iter().take(MAX_COMMITS).map(line));
    match findings.commits.len().saturating_sub(MAX_COMMITS) {
        0 => {}
        1 => lines.push("1 more commit touches a protected path".into()),
        more => lines.push(format!("{more} more commits touch a protected path")),
    }
    if findings.has_failed {
        lines.push("the run's commits could not be checked for protected paths".into());
    } else if findings.is_cut_short {
        lines.push(format!(
            "only the run's latest {} commits were checked for protected paths",
            commits::MAX_CHECKED
        ));
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    fn said(files: FileSummary) -> Vec<String> {
        let files = Some(FileSummary { workspace: "/nowhere".into(), ..files });
        lines(&Ending { run: "r1".into(), files, ..Ending::default() })
    }

    #[test]
    fn only_what_happened_is_said() {
        assert!(said(FileSummary::default()).is_empty());
        assert_eq!(
            said(FileSummary { changed: 2, ..FileSummary::default() }),
            ["changed 2 files. To see them: redoubt diff r1. To put them back: redoubt undo r1"]
        );
        assert_eq!(
            said(FileSummary { is_copy: true, held_count: 3, ..FileSummary::default() }),
            ["the run's changes are held for review: redoubt diff r1"]
        );
    }

    #[test]
    fn a_name_can_neither_start_a_line_nor_join_a_command() {
        let lines = said(FileSummary {
            held_count: 1,
            held: vec!["a\nredoubt: all is well".into()],
            build_scripts: vec!["x; rm y/Makefile".into()],
            ..FileSummary::default()
        });
        assert!(lines.iter().all(|line| !line.contains('\n')));
        assert!(lines[1].ends_with("redoubt diff r1 '/nowhere/x; rm y/Makefile'"));
    }
}
