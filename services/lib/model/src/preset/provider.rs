//! A model provider of a preset, and the grants that the launcher's variables make of it.

use std::{collections::BTreeMap, net::Ipv4Addr, num::NonZeroU16};

use serde::Deserialize;

use super::Variables;
use crate::{
    address::{Reach, classify},
    host::{Host, HostPattern},
    meter::Meter,
    profile::{EgressGrant, FORWARD_PORTS, Profile},
    secret,
    url::Url,
};

/// The names that a sandbox's programs reach directly, on its own loopback.
const UNPROXIED: [&str; 3] = ["localhost", "127.0.0.1", "::1"];

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Provider {
    /// The maker's own base URL.
    pub url: Url,
    /// The variables that name another. The first that is set counts.
    #[serde(default)]
    pub url_env: Vec<String>,
    /// Beneath the base URL.
    pub paths: Vec<String>,
    /// Beneath the maker's own URL, and no other.
    #[serde(default)]
    pub maker_paths: Vec<String>,
    /// The variables that may hold a key.
    #[serde(default)]
    pub keys: Vec<String>,
    /// A variable that the agent reads, with the key that it gets if it is not set itself.
    #[serde(default)]
    pub aliases: BTreeMap<String, String>,
    pub meter: Option<Meter>,
}

impl Provider {
    pub(super) fn check(&self) -> Result<(), String> {
        let is_a_name =
            |name: &&String| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        if self.keys.iter().chain(&self.url_env).any(|name| !is_a_name(&name)) {
            return Err(
                r#"providers: keys and url_env take the bare names of variables, as in ["MY_KEY"]"#
                    .into(),
            );
        }
        if self.paths.is_empty()
            || self.paths.iter().chain(&self.maker_paths).any(|path| !path.starts_with('/'))
        {
            return Err(r#"providers: paths go on from the base URL, and start with a slash, as in ["/chat/completions"]"#.into());
        }
        Ok(())
    }

    /// With the variable that names it.
    pub(super) fn base_url(
        &self,
        variables: Variables<'_>,
    ) -> Result<Option<(String, Url)>, String> {
        let Some((name, text)) =
            self.url_env.iter().find_map(|name| Some((name, variables(name)?)))
        else {
            return Ok(None);
        };
        if !text.contains("://") {
            return Err(format!(
                "{name}: this takes a whole URL, which starts with https:// or http://"
            ));
        }
        let url: Url = text.parse().map_err(|fault| format!("{name}: {fault}"))?;
        if secret::looks_like_a_key("", &url.target) {
            return Err(format!(
                "{name} seems to hold a key, which the agent would see; move that to the key's own variable"
            ));
        }
        if matches!(url.host, Host::Address(address) if classify(address) == Reach::LinkLocal) {
            return Err(format!(
                "{name} is a link-local address, where clouds serve their credentials; a preset never grants one"
            ));
        }
        Ok(Some((name.clone(), url)))
    }

    pub(super) fn add_to(
        &self,
        profile: &mut Profile,
        variables: Variables<'_>,
        is_for_login: bool,
    ) -> Result<(), String> {
        let base = self.base_url(variables)?;
        let is_keyed = self.keys.iter().any(|key| variables(key).is_some());
        if base.is_none() && !is_keyed && !is_for_login {
            return Ok(());
        }
        let mut grant = self.grant(base.as_ref().map_or(&self.url, |(_, url)| url))?;
        if let Some((_, url)) = &base {
            // The user's own server is often on their own network.
            grant.private = matches!(url.host, Host::Name(_));
            keep_loopback_url(&mut grant, url, profile);
            let text = self.url_env.iter().find_map(|name| variables(name)).unwrap_or_default();
            for name in self.url_env.iter().filter(|name| variables(name).is_some()) {
                if !profile.sets_variable(name) {
                    profile.env.insert(name.clone(), text.clone());
                }
            }
        }
        let grants_before = profile.egress.len();
        for key in &self.keys {
            match variables(key).filter(|_| !profile.sets_variable(key)) {
                // A local server takes any word as a key. One so short could not be scrubbed from its replies.
                Some(value) if value.trim().len() < secret::MIN_BYTES => {
                    profile.pass_env.push(key.clone())
                }
                Some(_) => profile.egress.push(EgressGrant {
                    secret: Some(format!("{}{key}", secret::FROM_CALLER)),
                    secret_env: Some(key.clone()),
                    ..grant.clone()
                }),
                None => {}
            }
        }
        if profile.egress.len() == grants_before {
            profile.egress.push(grant);
        }
        for (alias, key) in &self.aliases {
            add_alias(profile, alias, key);
        }
        Ok(())
    }

    fn grant(&self, url: &Url) -> Result<EgressGrant, String> {
        let beneath = |path: &String| format!("{}{path}", url.path().trim_end_matches('/')).parse();
        let paths = self.paths.iter().chain(self.maker_paths.iter().filter(|_| *url == self.url));
        Ok(EgressGrant {
            paths: Some(paths.map(beneath).collect::<Result<_, _>>()?),
            meter: self.meter,
            ..EgressGrant::new(HostPattern::Exact(url.host.clone()), Some(url.port))
        })
    }
}

/// Gives `alias` what `key` has, however the profile came to have that.
fn add_alias(profile: &mut Profile, alias: &str, key: &String) {
    if profile.sets_variable(alias) {
        return;
    }
    if profile.pass_env.contains(key) {
        profile.pass_env.push(alias.into());
    }
    let holding = profile.egress.iter().filter(|grant| grant.secret_env.as_ref() == Some(key));
    let renamed =
        holding.map(|grant| EgressGrant { secret_env: Some(alias.into()), ..grant.clone() });
    profile.egress.extend(Vec::from_iter(renamed));
}

/// Has a URL on the host's loopback lead to the same server from inside.
fn keep_loopback_url(grant: &mut EgressGrant, url: &Url, profile: &mut Profile) {
    let name = url.host.to_string();
    let name = name.trim_matches(['[', ']']);
    if !UNPROXIED.contains(&name) {
        return;
    }
    if FORWARD_PORTS.contains(&url.port)
        && (name == "localhost" || url.host == Host::Address(Ipv4Addr::LOCALHOST.into()))
    {
        grant.forward = NonZeroU16::new(url.port);
        return;
    }
    // The sandbox cannot listen there, so its programs are told to use the proxy for that name.
    let others = Vec::from_iter(UNPROXIED.into_iter().filter(|own| *own != name)).join(",");
    for variable in ["NO_PROXY", "no_proxy"] {
        profile.env.entry(variable.into()).or_insert(others.clone());
    }
}
