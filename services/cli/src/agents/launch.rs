//! What a preset does when its run is launched: its checks, its one line, and its arguments.

use std::{env, fs};

use anyhow::{Result, anyhow, ensure};
use redoubt_model::{
    address::{Reach, classify},
    host::Host,
    meter::Meter,
    preset::fill_in,
    profile::Profile,
    url::Url,
};
use redoubt_proto::{Launch, Login};

use super::Agent;
use crate::{client::Client, print};

impl Agent {
    /// The line that says how to install `program`, if it is this agent's and this machine lacks it.
    pub fn lacks_program(&self, program: &str) -> Option<String> {
        let path = env::var_os("PATH").unwrap_or_default();
        let is_found =
            env::split_paths(&path).any(|folder| fs::metadata(folder.join(program)).is_ok());
        let install = Some(&self.preset.install).filter(|install| !install.is_empty())?;
        (!is_found && self.preset.commands.iter().any(|own| own == program))
            .then(|| format!("{program} is not on your PATH. To install it: {install}"))
    }

    /// A base URL comes from the environment, and so must not open a port that only Redoubt should use.
    pub async fn check_base_urls(&self, client: &Client) -> Result<()> {
        let urls =
            self.preset.base_urls(&|name| self.variable(name)).map_err(|fault| anyhow!(fault))?;
        // The makers' port. No service of Redoubt's speaks a model's API there.
        let urls =
            Vec::from_iter(urls.into_iter().filter(|(_, url)| !(url.secure && url.port == 443)));
        if urls.is_empty() {
            return Ok(());
        }
        let roster = client.freeze_state().await?.roster;
        let announced = roster
            .into_iter()
            .flat_map(|it| {
                [Some(it.address), it.public, it.door.map(|it| it.replace("https://", ""))]
            })
            .flatten();
        let own = Vec::from_iter(announced.chain(client.config.all_addresses()));
        for (variable, url) in urls {
            let console = crate::console::listens_on(&client.home, url.port)
                .then(|| format!("127.0.0.1:{}", url.port));
            ensure!(
                !own.iter().chain(&console).any(|address| may_lead_to(&url, address)),
                "{variable} names port {}, which is one of Redoubt's own; set it to your model's URL",
                url.port
            );
        }
        Ok(())
    }

    pub fn equip(&self, launch: &mut Launch, profile: &Profile) {
        let preset = &self.preset;
        let is_own =
            preset.commands.iter().any(|own| launch.program().rsplit('/').next() == Some(own));
        if is_own {
            let inside = |name: &str| profile.known_variable(name);
            launch
                .command
                .splice(1..1, preset.arguments.iter().filter_map(|word| fill_in(word, &inside)));
        }
        print::note(&self.describe(profile));
        if preset.has_key_in(profile) || preset.keys().is_empty() {
            return;
        }
        let keys = Vec::from_iter(
            preset.providers.iter().filter_map(|provider| provider.keys.first().cloned()),
        );
        let (name, keys) = (&preset.name, keys.join(" or "));
        match &preset.login {
            Some(login) => {
                let advice = format!(
                    "{name} has no key, and no login in this workspace. Export {keys}, or {}",
                    login.how
                );
                launch.login = Some(Login { file: login.file.clone(), advice });
            }
            None => print::note(&format!("{name} has no key. Export {keys}")),
        }
    }

    fn describe(&self, profile: &Profile) -> String {
        let distinct = |mut words: Vec<String>| {
            words.sort();
            words.dedup();
            words.join(", ")
        };
        let hosts =
            distinct(Vec::from_iter(profile.egress.iter().map(|grant| match &grant.ports[..] {
                [port] if port.get() != 443 => format!("{}:{port}", grant.host),
                _ => grant.host.to_string(),
            })));
        let keys = distinct(Vec::from_iter(
            profile.egress.iter().filter_map(|grant| grant.secret_env.clone()),
        ));
        let mut parts = vec![if hosts.is_empty() {
            "may reach no host".into()
        } else {
            format!("may reach {hosts}")
        }];
        parts.extend((!keys.is_empty()).then(|| format!("holds a placeholder for {keys}")));
        let unmetered = profile.egress.iter().filter(|grant| grant.meter == Some(Meter::Off));
        let unmetered = distinct(unmetered.map(|grant| grant.host.to_string()).collect());
        parts.extend((!unmetered.is_empty()).then(|| format!("has no budget on {unmetered}")));
        let held =
            profile.pass_env.iter().filter(|name| self.preset.keys().contains(&name.as_str()));
        let held = distinct(held.cloned().collect());
        parts.extend((!held.is_empty()).then(|| format!("holds {held} as it is")));
        parts.push(match &profile.home {
            Some(name) => format!("has your settings in the home {name}"),
            None => "has your settings in a home kept for this workspace".into(),
        });
        let line = format!("{} {}. {}", self.preset.name, parts.join("; "), self.preset.note);
        line.trim_end().into()
    }
}

/// A name may resolve anywhere, so for one the port alone decides.
fn may_lead_to(url: &Url, address: &str) -> bool {
    let Some((host, port)) = address.rsplit_once(':') else { return false };
    let is_here =
        |host: &Host| matches!(host, Host::Address(own) if classify(*own) == Reach::Loopback);
    let is_elsewhere = match (&url.host, host.parse::<Host>()) {
        (Host::Address(_), Ok(own @ Host::Address(_))) => {
            url.host != own && !is_here(&url.host) && host != "0.0.0.0" && host != "[::]"
        }
        _ => false,
    };
    port == url.port.to_string() && !is_elsewhere
}
