//! Finds the commits of a run that touch a protected path.
//!
//! Git never sees the repository's own folder, whose settings could make it run a program. It gets an
//! empty one, and only the objects are borrowed.

use std::{
    env,
    ffi::OsStr,
    fs::{self, File},
    io::Read,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use redoubt_proto::MovedRefs;
use rustix::fs::{Mode, OFlags};
use tempfile::TempDir;

pub const MAX_CHECKED: usize = 1000;
/// For all the repositories together. Any file that git opens there may be a FIFO.
const TIME_LIMIT: Duration = Duration::from_secs(2);
const MAX_OUTPUT_BYTES: u64 = 32 << 20;
const MAX_SHALLOW_BYTES: u64 = 1 << 20;
/// The indexes beside the objects are the run's to write, and could leave a commit out.
const CONFIG: &str = "[core]\nbare = true\ncommitGraph = false\nmultiPackIndex = false\n";
/// The length of an id in each object format, and the settings that choose it.
const FORMATS: [(usize, &str); 2] =
    [(40, ""), (64, "repositoryFormatVersion = 1\n[extensions]\nobjectFormat = sha256\n")];
/// `-c` gives a merge's own changes. `--ignore-missing` counts only if it comes before `--stdin`.
const LOG: [&str; 12] = [
    "log",
    "--format=%H",
    "--raw",
    "-z",
    "-c",
    "--root",
    "--no-renames",
    "--no-ext-diff",
    "--no-textconv",
    "--ignore-submodules=none",
    "--ignore-missing",
    "--stdin",
];

pub struct Commit {
    pub id: String,
    /// The first protected path that it touches.
    pub path: PathBuf,
    /// Where git must be run to show it, unless that is the workspace's own repository.
    pub repository: Option<PathBuf>,
}

#[derive(Default)]
pub struct Findings {
    /// The latest first.
    pub commits: Vec<Commit>,
    pub has_failed: bool,
    /// A repository had more than `MAX_CHECKED`.
    pub is_cut_short: bool,
}

struct Search<'a> {
    git: PathBuf,
    workspace: &'a Path,
    is_protected: &'a dyn Fn(&Path) -> bool,
    deadline: Instant,
    findings: Findings,
}

/// Finds nothing where there is no git, or the repository is on another machine.
pub fn check(
    workspace: &Path,
    repositories: &[MovedRefs],
    is_protected: &dyn Fn(&Path) -> bool,
) -> Findings {
    let Some(git) = crate::agents::git_programs().find(|git| !git.starts_with(workspace)) else {
        return Findings::default();
    };
    let (deadline, findings) = (Instant::now() + TIME_LIMIT, Findings::default());
    let mut search = Search { git, workspace, is_protected, deadline, findings };
    for moved in repositories {
        let folder = Path::new(&moved.git_folder);
        if !folder.is_absolute() || !folder.is_dir() {
            continue;
        }
        // Each format by itself, or one ref with an id of the wrong length would hide all the others.
        for (length, settings) in FORMATS {
            let Some(revisions) = revisions(moved, length) else { continue };
            let log = search.log(folder, settings, &revisions);
            if log.and_then(|log| search.read(folder, &log)).is_err() {
                search.findings.has_failed = true;
            }
        }
    }
    search.findings
}

fn is_id(text: &[u8]) -> bool {
    FORMATS.iter().any(|format| format.0 == text.len()) && text.iter().all(u8::is_ascii_hexdigit)
}

/// Git's input. `None` if no new id has that length.
fn revisions(moved: &MovedRefs, length: usize) -> Option<String> {
    let lines = |ids: &[String], mark: &str| {
        let valid = ids.iter().filter(|id| id.len() == length && is_id(id.as_bytes()));
        String::from_iter(valid.map(|id| format!("{mark}{id}\n")))
    };
    let new = lines(&moved.new, "");
    (!new.is_empty()).then(|| format!("{new}{}", lines(&moved.old, "^")))
}

/// Without it, git would look for the parents that a shallow clone lacks.
fn read_shallow(folder: &Path) -> Option<Vec<u8>> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(folder.join("shallow"), flags, Mode::empty()).ok()?);
    file.metadata().ok().filter(|found| found.is_file())?;
    let mut bytes = Vec::new();
    file.take(MAX_SHALLOW_BYTES).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

/// All that it writes, if it succeeds in time.
fn output_by(deadline: Instant, child: &mut Child) -> Result<Vec<u8>> {
    let output = child.stdout.take().context("git has no output")?;
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        let mut bytes = Vec::new();
        let read = output.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes);
        let _ = sender.send(read.map(|_| bytes));
    })?;
    let bytes = receiver.recv_timeout(deadline.saturating_duration_since(Instant::now()))??;
    ensure!((bytes.len() as u64) < MAX_OUTPUT_BYTES, "git wrote too much");
    loop {
        if let Some(status) = child.try_wait()? {
            ensure!(status.success(), "git failed");
            return Ok(bytes);
        }
        ensure!(Instant::now() < deadline, "git took too long");
        thread::sleep(Duration::from_millis(1));
    }
}

impl Search<'_> {
    fn empty_repository(&self, settings: &str) -> Result<TempDir> {
        // Another run may still be writing in the workspace.
        let usual = env::temp_dir().canonicalize().ok();
        let parent = usual.filter(|folder| !folder.starts_with(self.workspace));
        let empty = tempfile::tempdir_in(parent.unwrap_or_else(|| PathBuf::from("/tmp")))?;
        fs::create_dir(empty.path().join("refs"))?;
        fs::create_dir(empty.path().join("objects"))?;
        fs::write(empty.path().join("HEAD"), "ref: refs/heads/none\n")?;
        fs::write(empty.path().join("config"), format!("{CONFIG}{settings}"))?;
        Ok(empty)
    }

    fn log(&self, folder: &Path, settings: &str, revisions: &str) -> Result<Vec<u8>> {
        let empty = self.empty_repository(settings)?;
        if let Some(shallow) = read_shallow(folder) {
            fs::write(empty.path().join("shallow"), shallow)?;
        }
        // A file, since a pipe could fill while git is stuck.
        let input = empty.path().join("revisions");
        fs::write(&input, revisions)?;
        let mut child = Command::new(&self.git)
            .args(LOG)
            .arg(format!("--max-count={}", MAX_CHECKED + 1))
            .env_clear()
            .env("GIT_DIR", empty.path())
            .env("GIT_OBJECT_DIRECTORY", folder.join("objects"))
            .env("GIT_CONFIG_NOSYSTEM", "1")
            .env("GIT_CONFIG_GLOBAL", "/dev/null")
            .current_dir(empty.path())
            .stdin(File::open(&input)?)
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()?;
        let output = output_by(self.deadline, &mut child);
        let _ = child.kill();
        let _ = child.wait();
        output
    }

    /// A field that starts with `:` describes a change, and only the field after one is a path. So no
    /// file's name can pass for a commit.
    fn read(&mut self, folder: &Path, log: &[u8]) -> Result<()> {
        let workspace = self.workspace;
        let top = folder.parent().filter(|_| folder.ends_with(".git")).unwrap_or(folder);
        let nested = Some(top).filter(|top| top.starts_with(workspace) && *top != workspace);
        let (mut fields, mut unreported, mut seen) = (log.split(|byte| *byte == 0), None, 0);
        while let Some(field) = fields.next() {
            ensure!(Instant::now() < self.deadline, "there are too many paths");
            let field = field.trim_ascii();
            if is_id(field) {
                seen += 1;
                if seen > MAX_CHECKED {
                    self.findings.is_cut_short = true;
                    break;
                }
                unreported = Some(field);
            } else if field.starts_with(b":") {
                let path = Path::new(OsStr::from_bytes(fields.next().context("no path")?));
                let Some(id) = unreported else { continue };
                let mut tops = [workspace].into_iter().chain(nested);
                if tops.any(|top| (self.is_protected)(&top.join(path))) {
                    unreported = None;
                    self.findings.commits.push(Commit {
                        id: String::from_utf8_lossy(id).into_owned(),
                        path: path.to_owned(),
                        repository: nested.map(Path::to_path_buf),
                    });
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn git(top: &Path, words: &[&str]) -> String {
        let mut git = Command::new("git");
        git.args(["-c", "user.name=a", "-c", "user.email=a@example.com"]).args(words);
        git.env("GIT_CONFIG_GLOBAL", "/dev/null").env_remove("GIT_DIR");
        let ran = git.env_remove("GIT_INDEX_FILE").current_dir(top).output().unwrap();
        assert!(ran.status.success(), "{ran:?}");
        String::from_utf8(ran.stdout).unwrap().trim().to_owned()
    }

    fn commit(top: &Path, name: &str, text: &str) -> String {
        fs::write(top.join(name), text).unwrap();
        git(top, &["add", "-A"]);
        git(top, &["commit", "-qm", "change"]);
        git(top, &["rev-parse", "HEAD"])
    }

    fn found(top: &Path, old: Vec<String>, new: Vec<String>) -> (Vec<String>, bool) {
        let git_folder = top.join(".git").to_string_lossy().into_owned();
        let is_protected = |path: &Path| path.ends_with(".envrc");
        let findings = check(top, &[MovedRefs { git_folder, old, new }], &is_protected);
        (Vec::from_iter(findings.commits.into_iter().map(|it| it.id)), findings.has_failed)
    }

    #[test]
    fn a_root_and_a_merges_own_change_are_found_and_the_repositorys_settings_are_not_read() {
        for format in ["--object-format=sha1", "--object-format=sha256"] {
            let folder = tempfile::tempdir().unwrap();
            let top = folder.path();
            git(top, &["init", "-qb", "main", format]);
            let root = commit(top, ".envrc", "one");
            git(top, &["checkout", "-qb", "side"]);
            commit(top, ":side", "");
            git(top, &["checkout", "-q", "main"]);
            commit(top, &"a".repeat(40), "");
            git(top, &["merge", "-q", "--no-commit", "side"]);
            let merge = commit(top, ".envrc", "two");
            fs::write(top.join(".git/config"), "[not valid").unwrap();

            let new = vec!["--all".into(), "1".repeat(40), "1".repeat(64), merge.clone()];
            let old = vec![root.clone(), "2".repeat(root.len())];
            assert_eq!(found(top, old, new).0, [merge.as_str()]);
            assert_eq!(found(top, vec![], vec![merge.clone()]), (vec![merge, root], false));
        }
    }

    #[test]
    fn a_fifo_among_the_objects_costs_only_the_time_limit() {
        let folder = tempfile::tempdir().unwrap();
        let top = folder.path();
        git(top, &["init", "-q"]);
        let id = commit(top, ".envrc", "");
        let fifos = [".git/shallow", ".git/objects/info/alternates"];
        assert!(Command::new("mkfifo").args(fifos).current_dir(top).status().unwrap().success());
        assert_eq!(found(top, vec![], vec![id]), (Vec::new(), true));
    }
}
