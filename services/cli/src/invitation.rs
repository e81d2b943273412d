//! What a CLI, a runner or an interlock elsewhere needs to reach a deployment, as one line of text.

use std::{
    collections::BTreeMap,
    io::{self, IsTerminal, Read},
};

use anyhow::{Context, Result, ensure};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use redoubt_chassis::{config::Config, files, home::Home, trust};
use redoubt_model::{amount::Span, identity::Service};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::print::Printer;

const PREFIX: &str = "redoubt-invitation-1.";
const MAX_BYTES: u64 = 4 << 20;

#[derive(Serialize, Deserialize)]
pub struct Invitation {
    /// The trust folder's files, by name.
    pub trust: BTreeMap<String, String>,
    addresses: BTreeMap<Service, Vec<String>>,
    lease: Span,
    /// For the first person: the founder's key.
    pub founder: Option<String>,
    /// For a runner: its instance, and its first key and certificate.
    runner: Option<(String, String)>,
    /// For an interlock, the same.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    interlock: Option<(String, String)>,
}

impl Invitation {
    /// With the addresses that these settings give.
    pub fn to(home: &Home, config: &Config) -> Result<Self> {
        let listed = |service| {
            (service, config.addresses(home, service).iter().map(ToString::to_string).collect())
        };
        let (trust, addresses) = (trust::public_files(home)?, Service::ALL.map(listed).into());
        Ok(Self {
            trust,
            addresses,
            lease: config.lease,
            founder: None,
            runner: None,
            interlock: None,
        })
    }

    pub fn identity(&mut self, service: Service) -> &mut Option<(String, String)> {
        if service == Service::Interlock { &mut self.interlock } else { &mut self.runner }
    }

    /// The command that takes it.
    pub fn purpose(&self) -> &'static str {
        match (&self.runner, &self.interlock) {
            (Some(_), _) => "redoubt runners join",
            (_, Some(_)) => "redoubt pi serve",
            _ => "redoubt enrol",
        }
    }

    pub fn line(&self) -> Result<String> {
        Ok(PREFIX.to_owned() + &BASE64_URL_SAFE_NO_PAD.encode(serde_json::to_vec(self)?))
    }

    pub fn print(&self, out: Printer) -> Result<()> {
        let line = self.line()?;
        Ok(out.result(json!({ "invitation": line }), || line.clone())?)
    }

    /// From standard input. `source` is the command that prints one.
    pub fn read(source: &str) -> Result<Self> {
        let wanted = format!("standard input must hold an invitation, as `{source}` prints");
        ensure!(!io::stdin().is_terminal(), wanted);
        let mut bytes = Vec::new();
        io::stdin().take(MAX_BYTES).read_to_end(&mut bytes)?;
        // A mail client folds it, and Windows may save it with two bytes a letter.
        let is_part = |byte: &u8| !byte.is_ascii_whitespace() && (1..128).contains(byte);
        let text: String = bytes.into_iter().filter(is_part).map(char::from).collect();
        let body = text.split_once(PREFIX).context(wanted)?.1;
        let body = body.split(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c)).next();
        let json = BASE64_URL_SAFE_NO_PAD.decode(body.unwrap_or_default()).unwrap_or_default();
        serde_json::from_slice(&json)
            .context("the invitation is cut short or altered; copy it again")
    }

    /// Makes `home` one of this deployment's. One that is so already gets the new addresses.
    pub fn furnish(&self, home: &Home) -> Result<()> {
        let id = self.trust.get("deployment").context("the invitation names no deployment")?;
        if let Ok(own) = trust::deployment_id(home) {
            let authority = files::read(&home.trust().join("authority.crt")).ok();
            ensure!(
                own == id.trim()
                    && home.is_remote()
                    && authority.as_ref() == self.trust.get("authority.crt"),
                "{} belongs to the deployment {own} already; set REDOUBT_HOME to another folder",
                home.path().display()
            );
        }
        let text = files::read_if_present(&home.config())?.unwrap_or_default();
        let mut settings: toml::Table =
            text.parse().with_context(|| format!("{} is wrong", home.config().display()))?;
        settings.insert("lease".into(), self.lease.to_string().into());
        settings.insert("addresses".into(), toml::Value::try_from(&self.addresses)?);
        files::replace(&home.remote_mark(), "")?;
        files::replace(&home.config(), settings.to_string())?;
        for name in trust::PUBLIC_FILES {
            self.trust
                .get(name)
                .map(|text| files::replace(&home.trust().join(name), text))
                .transpose()?;
        }
        Ok(())
    }
}
