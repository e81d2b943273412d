//! The files that the runner makes for a sandbox, so that programs find the doors unchanged.

use std::path::Path;

use anyhow::Result;
use redoubt_init::protocol::CONTAINER_INIT;
use redoubt_model::profile::Profile;
use redoubt_proto::ShownFile;

use super::{NEVER_GRANTED, Place, View, resolve::resolve};

pub const BUNDLE: &str = "/.redoubt-ca.pem";
pub const MCP_CONFIG: &str = "/.redoubt-mcp.json";
const SSH_CONFIG: &str = "/etc/ssh/ssh_config";

impl View {
    pub fn is_given(&self, path: &str) -> bool {
        matches!(self.places.get(Path::new(path)), Some(Place::Given(_)))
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
