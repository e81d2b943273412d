//! The files that the runner makes for a sandbox, so that programs find the doors unchanged.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use redoubt_init::protocol::CONTAINER_INIT;
use redoubt_model::profile::Profile;
use redoubt_proto::ShownFile;

use super::{Place, View, plan::NEVER_GRANTED, resolve::resolve};

pub const BUNDLE: &str = "/.redoubt-ca.pem";
pub const MCP_CONFIG: &str = "/.redoubt-mcp.json";
const PACKAGE: &str = "/.redoubt-release";
const CANDIDATE: &str = "/.redoubt-candidate";
const PARTS: &str = "/.redoubt-parts";
/// Where Debian, Alpine and Fedora keep the authorities that programs trust by default.
const SYSTEM_BUNDLES: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/ssl/cert.pem", "/etc/pki/tls/certs/ca-bundle.crt"];
const SSH_CONFIG: &str = "/etc/ssh/ssh_config";

/// The launcher's own, where that can stand in `/etc/passwd` for a user who is not root.
pub fn account_name(user: &str) -> &str {
    let is_plain = user.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    if is_plain && !user.is_empty() && user != "root" { user } else { "workload" }
}

impl View {
    pub fn is_given(&self, path: &str) -> bool {
        matches!(self.places.get(Path::new(path)), Some(Place::Given(_)))
    }

    pub fn start_in_package(&mut self, folder: PathBuf) {
        self.places.insert(PACKAGE.into(), Place::Package(folder));
        self.start_in = Some(PACKAGE.into());
    }

    /// `parts` are those of a round, by their participants.
    pub fn equip_for_job(&mut self, candidate: PathBuf, parts: Vec<(String, PathBuf)>) {
        self.places.insert(CANDIDATE.into(), Place::Kept(candidate));
        self.places.extend(
            parts
                .into_iter()
                .map(|(name, folder)| (Path::new(PARTS).join(name), Place::Package(folder))),
        );
    }

    /// The variables that tell a job where those are.
    pub fn job_variables(&self) -> impl Iterator<Item = (&str, &str)> {
        [("REDOUBT_CANDIDATE", CANDIDATE), ("REDOUBT_PARTS", PARTS)]
            .into_iter()
            .filter(|(_, path)| self.places.keys().any(|it| it.starts_with(path)))
    }

    /// Refuses a grant inside a holdout, and hides one that is inside a grant.
    pub fn withhold(&mut self, holdouts: &[String]) -> Result<()> {
        for holdout in holdouts.iter().map(Path::new) {
            let Ok(path) = holdout.canonicalize() else {
                let above = holdout.ancestors().find_map(|it| it.canonicalize().ok());
                ensure!(
                    !above.is_some_and(|it| self.shows(&it)),
                    "the holdout {} is missing, so it could appear inside a grant; make it, or `redoubt holdout remove` it",
                    holdout.display()
                );
                continue;
            };
            let is_granted = self.grants().any(|(it, _)| it.starts_with(&path))
                || !path.is_dir() && self.shows(&path);
            ensure!(
                !is_granted,
                "{} is holdout data, which is open only to evaluation; remove its grant",
                path.display()
            );
            self.masked.push(path);
            *self = self.clone().finish()?;
        }
        Ok(())
    }

    /// A grant there shows the host's own file, and must not gain a mount point.
    pub fn give_setting(&mut self, path: &str, text: &str) {
        if !text.is_empty() && !self.shows(path.as_ref()) {
            self.places.entry(path.into()).or_insert(Place::Given(text.into()));
        }
    }

    /// An image does not know the user that its container runs as.
    pub fn give_accounts(&mut self, name: &str, ids: (u32, u32)) {
        for (path, text) in self.accounts(name, ids) {
            self.places.insert(path.into(), Place::Given(text.into()));
        }
    }

    /// The paths and texts of the files that name the workload's user and group.
    pub(super) fn accounts(
        &self,
        name: &str,
        (uid, gid): (u32, u32),
    ) -> [(&'static str, String); 2] {
        let (name, home) =
            (account_name(name), self.home.to_string_lossy().replace([':', '\n'], "_"));
        let root = if uid == 0 { "" } else { "root:x:0:0:root:/root:/bin/sh\n" };
        [
            (
                "/etc/passwd",
                format!("{name}:x:{uid}:{gid}:{name}:{home}:{}\n{root}", self.shell(None)),
            ),
            ("/etc/group", format!("{name}:x:{gid}:\nroot:x:0:\n")),
        ]
    }

    /// The user's own if the sandbox has it. Agents write their commands for bash.
    pub fn shell<'a>(&self, own: Option<&'a str>) -> &'a str {
        let is_there = |shell: &&str| {
            shell.starts_with('/')
                && resolve(shell.as_ref())
                    .is_ok_and(|it| it.locations().all(|path| self.shows(path)))
        };
        own.into_iter().chain(["/bin/bash"]).find(is_there).unwrap_or("/bin/sh")
    }

    /// For programs that read no variable. In an image it is not known which of them is read.
    fn system_bundles(&self) -> Vec<PathBuf> {
        let all = SYSTEM_BUNDLES.into_iter().map(PathBuf::from);
        if self.shows("/usr".as_ref()) {
            return all
                .filter_map(|path| path.canonicalize().ok())
                .filter(|it| !self.may_write(it))
                .collect();
        }
        all.collect()
    }

    pub fn give(
        &mut self,
        profile: &Profile,
        bundle: Option<String>,
        mcp: Option<&ShownFile>,
    ) -> Result<()> {
        let mut files = Vec::new();
        if let Some(text) = bundle {
            let paths = self.system_bundles().into_iter().chain([BUNDLE.into()]);
            files.extend(paths.map(|path| (path, text.clone())));
        }
        // ssh heeds no proxy variable.
        let is_not_web = |port: &std::num::NonZeroU16| ![80, 443].contains(&port.get());
        if profile.all_egress().iter().any(|it| !it.inspects() && it.ports.iter().any(is_not_web))
            && !self.shows(SSH_CONFIG.as_ref())
        {
            let text = format!(
                "Host * !localhost !127.0.0.1\n    ProxyCommand {CONTAINER_INIT} connect %h %p\n"
            );
            files.push((SSH_CONFIG.into(), text));
        }
        if let Some(ShownFile { path, text }) = mcp {
            files.push((MCP_CONFIG.into(), text.clone()));
            // The original holds credentials, and is where the agent will look.
            let original = resolve(&self.absolute(path)).ok().filter(|it| it.path.is_file());
            let mut hidden =
                self.masked.iter().map(AsRef::as_ref).chain(NEVER_GRANTED.map(Path::new));
            if let Some(original) =
                original.filter(|it| !hidden.any(|folder| it.path.starts_with(folder)))
            {
                self.links.extend(original.links);
                // Git must never see a file that Redoubt has altered, and only a guard can tell git from others.
                match self.shows(&original.path) {
                    true if self.has_guard() => {
                        self.guard.shown = Some((original.path, text.clone()))
                    }
                    true if redoubt_workspace::git_index::tracks_path(&original.path) => {}
                    _ => files.push((original.path, text.clone())),
                }
            }
        }
        if !files.is_empty() {
            self.places
                .extend(files.into_iter().map(|(path, text)| (path, Place::Given(text.into()))));
            *self = self.clone().finish()?;
        }
        Ok(())
    }
}
