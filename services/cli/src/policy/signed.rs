//! A profile with an owner's signature, as a file that any operator can run.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use redoubt_chassis::home::Home;
use redoubt_model::{
    identity::Role,
    profile::{Profile, Source},
    scope::Scope,
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{local, print::Printer, run::signed_launch};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Signed {
    redoubt_signed_profile: u32,
    /// The exact text that was signed.
    pub profile: String,
    pub signature: String,
}

impl Signed {
    /// `None` for anything else, which is then read as TOML.
    pub fn read(source: &Source) -> Result<Option<Self>> {
        let text = String::from_utf8_lossy(&source.bytes);
        let text = text.trim_start_matches('\u{feff}').trim();
        if !text.starts_with('{') || !text.contains("redoubt_signed_profile") {
            return Ok(None);
        }
        let signed: Self = serde_json::from_str(text)
            .with_context(|| format!("{} is damaged; sign the profile again", source.name))?;
        ensure!(signed.redoubt_signed_profile == FORMAT, "{} is from a newer Redoubt", source.name);
        Ok(Some(signed))
    }
}

pub async fn sign(profile: &Profile, path: &Path, out: Printer) -> Result<()> {
    let client = local::ensure_up(Home::from_env()?).await?;
    let signer = client.freeze_state().await?.caller.unwrap_or_default();
    let covers = |own: &String| own.parse::<Scope>().is_ok_and(|own| own.covers(&profile.scope));
    ensure!(
        signer.roles.contains(&Role::Owner.to_string()) && signer.scopes.iter().any(covers),
        "{}'s key does not have the owner role over {}, so no run would be admitted with its signature",
        signer.name,
        profile.scope
    );
    let launch = signed_launch(&client, profile)?;
    let digest = redoubt_model::digest(&launch.profile);
    let signed = Signed {
        redoubt_signed_profile: FORMAT,
        profile: launch.profile,
        signature: launch.signature,
    };
    std::fs::write(path, format!("{:#}\n", json!(signed)))
        .with_context(|| format!("cannot write {}", path.display()))?;
    Ok(out.result(
        json!({ "signed": path.to_string_lossy(), "digest": digest, "signed_by": signer.name }),
        || {
            format!(
                "Wrote {0}. Any operator of {1} can now use: redoubt run --profile {0}",
                path.display(),
                profile.scope
            )
        },
    )?)
}
