//! What an owner signs.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{autonomy::Rung, freeze::OrderId, profile::Profile, scope::Scope, secret, text::clip};

pub const MAX_FILES: usize = 10_000;
pub const MAX_BYTES: u64 = 4 << 30;
const MAX_PATH_BYTES: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Safetensors,
    Gguf,
    Onnx,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged, deny_unknown_fields)]
pub enum File {
    Plain { sha256: String, bytes: u64, executable: bool },
    Link { link: String },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    /// The format's version.
    pub redoubt_release: u32,
    pub name: String,
    pub version: String,
    pub command: Vec<String>,
    pub profile: Profile,
    /// By their paths in the package.
    pub files: BTreeMap<String, File>,
    pub models: BTreeMap<String, Format>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lineage: Option<Lineage>,
}

/// Where a candidate came from, as Redoubt saw it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lineage {
    /// The digest of the release that the job began with.
    pub parent: String,
    /// The job, whose records hold its command and what it could read.
    pub run: String,
    pub launched_by: String,
    /// The digest of each participant's part, by their name.
    pub participants: BTreeMap<String, String>,
    /// The order under which `release` signed it, in an owner's place.
    pub delegation: Option<OrderId>,
}

/// For a release's name or its version.
pub fn check_name(name: &str) -> Result<(), String> {
    Scope::ALL.child(name).map(drop).map_err(|_| format!("{:?} cannot name a release or a version: use up to 64 letters, digits, `.`, `_` or `-`", clip(name, 80)))
}

/// A target can climb only at its start, where no other link can have led it elsewhere.
fn stays_inside(path: &str, target: &str) -> bool {
    let climbs = target.split('/').take_while(|it| *it == "..").count();
    let is_plain =
        target.split('/').skip(climbs).all(|it| !matches!(it, "" | "..") && !it.contains('\0'));
    is_plain && climbs <= path.matches('/').count() && target.len() <= MAX_PATH_BYTES
}

impl Manifest {
    pub fn read(json: &[u8]) -> Result<Self, String> {
        if crate::json::has_duplicate_key(json) {
            return Err("a key stands twice in the manifest".into());
        }
        let manifest: Self = serde_json::from_slice(json)
            .map_err(|error| format!("the manifest cannot be read: {error}"))?;
        manifest.check().map(|()| manifest)
    }

    pub fn check(&self) -> Result<(), String> {
        [&self.name, &self.version].into_iter().try_for_each(|it| check_name(it))?;
        self.profile.to_json()?;
        self.files.iter().try_for_each(|(path, file)| self.check_file(path, file))?;
        if let Some(path) =
            self.models.keys().find(|it| !matches!(self.files.get(*it), Some(File::Plain { .. })))
        {
            return Err(format!("{path:?} is declared as a model, and is no file of the package"));
        }
        let (profile, size) =
            (
                &self.profile,
                |it: &File| if let File::Plain { bytes, .. } = it { *bytes } else { 0 },
            );
        let takes_secrets = profile
            .all_egress()
            .iter()
            .filter_map(|it| it.secret.as_ref())
            .any(|it| it.starts_with(secret::FROM_CALLER));
        let rules = [
            (self.redoubt_release == 1, "this release is from a newer Redoubt"),
            (
                self.command.first().is_some_and(|it| !it.is_empty()),
                r#"name a command, as in ["python3", "agent.py"]"#,
            ),
            (
                self.files.len() <= MAX_FILES
                    && self.files.values().map(size).fold(0, u64::saturating_add) <= MAX_BYTES,
                "a package has at most 10,000 files and 4 GiB; put the rest in an image",
            ),
            (
                profile.image.iter().all(|it| it.contains("sha256:")),
                "a release names its image by digest, since a tag can move: NAME@sha256:…",
            ),
            (
                profile.pass_env.is_empty() && !takes_secrets,
                "a release takes no variable of its launcher's; use `env`, or `redoubt secret set`",
            ),
        ];
        rules.iter().find(|it| !it.0).map_or(Ok(()), |it| Err(it.1.into()))
    }

    fn check_file(&self, path: &str, file: &File) -> Result<(), String> {
        let is_inside = path.len() <= MAX_PATH_BYTES
            && path.split('/').all(|it| !matches!(it, "" | "." | "..") && !it.contains('\0'));
        let lies_in_a_file =
            path.match_indices('/').any(|(at, _)| self.files.contains_key(&path[..at]));
        let fault = match file {
            _ if !is_inside || lies_in_a_file => "is no path inside the package",
            File::Link { link } if !stays_inside(path, link) => {
                "is a link that leaves the package; copy its target in"
            }
            _ => return Ok(()),
        };
        Err(format!("{:?} {fault}", clip(path, MAX_PATH_BYTES)))
    }

    /// What making this of `parent` takes: `tune` if only declared models differ. With the first thing that does besides.
    pub fn rung_from(&self, parent: &Self) -> (Rung, Option<String>) {
        let is_code = |path: &&String| {
            self.files.get(*path) != parent.files.get(*path)
                && !(self.models.contains_key(*path)
                    && self.models.get(*path) == parent.models.get(*path))
        };
        let terms = |it: &Self| serde_json::json!([it.command, it.profile, it.models]);
        let changed = self
            .files
            .keys()
            .chain(parent.files.keys())
            .find(is_code)
            .cloned()
            .or_else(|| (terms(self) != terms(parent)).then(|| "its profile".into()));
        (if changed.is_some() { Rung::Edit } else { Rung::Tune }, changed)
    }
}
