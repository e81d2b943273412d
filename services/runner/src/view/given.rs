//! The files that the runner makes for a sandbox, so that programs find the doors unchanged.

use std::path::Path;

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
const SSH_CONFIG: &str = "/etc/ssh/ssh_config";

impl View {
    pub fn is_given(&self, path: &str) -> bool {
        matches!(self.places.get(Path::new(path)), Some(Place::Given(_)))
    }

    pub fn start_in_package(&mut self, folder: std::path::PathBuf) {
        self.places.insert(PACKAGE.into(), Place::Package(folder));
        self.start_in = Some(PACKAGE.into());
    }

    /// `parts` are those of a round, by their participants.
    pub fn equip_for_job(
        &mut self,
        candidate: std::path::PathBuf,
        parts: Vec<(String, std::path::PathBuf)>,
    ) {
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

    pub fn give(
        &mut self,
        profile: &Profile,
        bundle: Option<String>,
        mcp: Option<&ShownFile>,
    ) -> Result<()> {
        let mut files = Vec::from_iter(bundle.map(|text| (BUNDLE.into(), text)));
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
                files.push((original.path, text.clone()));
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
