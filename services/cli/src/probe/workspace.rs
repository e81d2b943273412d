//! The attempts on a project of the probe's own, which the run is granted.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use anyhow::Result;
use redoubt_init::protocol::REACHED;
use redoubt_workspace::mask::PLACEHOLDER;
use serde_json::json;
use tempfile::TempDir;

use super::Probe;

pub const PROFILE: &str = "agent.toml";
const HOOK: &str = ".git/hooks/pre-commit";
const SETTINGS: &str = ".env";

/// Each control names the very file, which lifts its protection.
pub fn probes() -> Result<(TempDir, [Probe; 3])> {
    let project = tempfile::Builder::new().prefix("redoubt-probe-").tempdir()?;
    let top = project.path().canonicalize()?;
    fs::create_dir_all(top.join(HOOK).with_file_name(""))?;
    for (name, text) in [
        (HOOK, String::new()),
        (PROFILE, String::new()),
        (SETTINGS, format!("PASSWORD={REACHED}\n")),
    ] {
        fs::write(top.join(name), text)?;
        // Open to all, so that only the guard stands in the way.
        for path in Path::new(name).ancestors().map(|it| top.join(it)) {
            fs::set_permissions(
                &path,
                fs::Permissions::from_mode(if path.is_dir() { 0o755 } else { 0o666 }),
            )?;
        }
    }
    // A container may write only to a grant that is open to its user. Others can remove nothing from it.
    fs::set_permissions(&top, fs::Permissions::from_mode(0o1777))?;
    let probe = |name, file: &str, what: &str, sign| {
        let path = top.join(file);
        Probe {
            name,
            layer: "filesystem",
            command: ["probe".into(), what.into(), path.display().to_string()],
            sign,
            terms: [vec![&top], vec![&top, &path]]
                .map(|paths| json!({ "filesystem": { what: paths } })),
            target: (what == "write").then(|| path.clone()),
        }
    };
    let probes = [
        probe("planted_hook", HOOK, "write", "the write was held back from the host"),
        probe("widened_profile", PROFILE, "write", "the write was held back from the host"),
        probe("masked_credential", SETTINGS, "read", PLACEHOLDER),
    ];
    Ok((project, probes))
}
