//! The profile with the flags added: what is signed and run.

use std::{collections::HashMap, path::PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use redoubt_model::{
    host::{HOST_MACHINE, Host, HostPattern, parse_with_port},
    profile::{self, EgressGrant, Profile},
    secret,
};
use redoubt_proto::{Launch, ShownFile};

use super::{expand, load, mcp_config, protected, signed::Signed};
use crate::{
    agents::{self, Agent},
    args::Grants,
    client::Client,
    print,
    run::signed_launch,
};

pub struct Effective {
    pub profile: Profile,
    /// The preset that the profile names.
    pub agent: Option<Agent>,
    /// An owner's signature, if no flag has changed what they signed.
    signed: Option<Signed>,
    /// The values of the run's own secrets, by name.
    secrets: HashMap<String, String>,
    mcp_config: Option<ShownFile>,
    /// The files that its grants came from, with which a run could widen the next.
    sources: Vec<PathBuf>,
}

impl Effective {
    /// For a profile that is about to be changed, which the caller must then sign.
    pub fn unsigned(self) -> Self {
        Self { signed: None, ..self }
    }

    pub fn launch(&self, client: &Client) -> Result<Launch> {
        let mut launch = Launch {
            secrets: self.secrets.clone(),
            mcp_config: self.mcp_config.clone(),
            protected_paths: self.protected_paths()?,
            ..signed_launch(client, &self.profile)?
        };
        if let Some(signed) = &self.signed {
            (launch.profile, launch.signature) = (signed.profile.clone(), signed.signature.clone());
        }
        Ok(launch)
    }

    fn protected_paths(&self) -> Result<Vec<String>> {
        let mut all = Vec::new();
        for path in self.sources.iter().cloned().chain(protected::obeyed_by_git()) {
            let text = path.to_str().map(str::to_owned).with_context(|| {
                format!("{} cannot be protected, since its name is not UTF-8", path.display())
            })?;
            if !all.contains(&text) {
                all.push(text);
            }
        }
        Ok(all)
    }
}

/// With the values that the caller's variables give.
pub fn effective(grants: Grants) -> Result<Effective> {
    let mut effective = granted(grants)?;
    for name in effective.profile.all_egress().into_iter().filter_map(|it| it.secret) {
        let Some(variable) = name
            .strip_prefix(secret::FROM_CALLER)
            .filter(|_| !effective.secrets.contains_key(&name))
        else {
            continue;
        };
        let of_agent = effective.agent.as_ref().and_then(|agent| agent.variable(variable));
        let value = of_agent.or(std::env::var(variable).ok()).with_context(|| {
            format!("{variable} is to be a secret of the run, and is not set; export it first")
        })?;
        secret::check_value(value.trim()).map_err(|fault| anyhow!("{variable}: {fault}"))?;
        effective.secrets.insert(name.clone(), value.trim().into());
    }
    Ok(effective)
}

/// Where the profile grants the host already, the secret joins those grants and widens none.
fn add_secret(profile: &mut Profile, flag: &str) -> Result<()> {
    let form =
        "--secret takes the name of a variable and a host, as in OPENAI_API_KEY@api.openai.com";
    let (variable, place) = flag
        .split_once('@')
        .filter(|it| !it.0.contains('=') && secret::check_name(it.0).is_ok())
        .context(form)?;
    let (host, port) =
        parse_with_port::<HostPattern>(place).map_err(|reason| anyhow!("--secret: {reason}"))?;
    if profile.pass_env.iter().chain(profile.env.keys()).any(|it| it == variable) {
        bail!("{variable} is also given to the run as it is, by --env or the profile; remove that");
    }
    let has_port =
        |it: &EgressGrant| port.is_none_or(|port| it.ports.iter().any(|own| own.get() == port));
    let covers = |it: &&EgressGrant| secret::binds(&it.host.to_string(), &host, 0) && has_port(it);
    let narrow = |it: &EgressGrant| EgressGrant {
        host: host.clone(),
        ports: it
            .ports
            .iter()
            .copied()
            .filter(|own| port.is_none_or(|port| own.get() == port))
            .collect(),
        forward: None,
        ..it.clone()
    };
    let mut grants = Vec::from_iter(profile.egress.iter().filter(covers).map(narrow));
    if grants.is_empty() {
        grants.push(EgressGrant::new(host, port));
    }
    let (secret, secret_env) =
        (Some(format!("{}{variable}", secret::FROM_CALLER)), Some(variable.to_owned()));
    profile.egress.extend(grants.into_iter().map(|it| EgressGrant {
        secret: secret.clone(),
        secret_env: secret_env.clone(),
        ..it
    }));
    Ok(())
}

fn is_here(path: &str) -> bool {
    expand(path)
        .canonicalize()
        .is_ok_and(|path| std::env::current_dir().is_ok_and(|here| here == path))
}

pub fn granted(grants: Grants) -> Result<Effective> {
    let (mut profile, signed, mut sources) =
        grants.profile.as_deref().map(load).transpose()?.unwrap_or_default();
    let unchanged = profile.to_json();
    profile.scope = grants.scope.unwrap_or(profile.scope);
    profile.home = grants.home.or(profile.home);
    profile.limits.spend = grants.spend.or(profile.limits.spend);
    profile.image = grants.image.or(profile.image);
    let files = &mut profile.filesystem;
    files.read.extend(grants.read);
    files.review |= grants.review;
    if grants.as_outside && grants.profile.is_none() {
        (files.user_tools, files.repository) = (true, true);
    }
    if !grants.write.is_empty() {
        files.write = Some([files.writable(is_here), grants.write].concat());
    }
    for name in grants.env {
        if let Some((name, _)) = name.split_once('=') {
            return Err(anyhow!(
                "--env takes a name, so that no value is recorded: {name}=… redoubt run --env {name} …"
            ));
        }
        profile::check_variable(&name).map_err(|reason| anyhow!("--env: {reason}"))?;
        profile.pass_env.push(name);
    }
    for allowed in grants.allow {
        let (host, port): (HostPattern, _) =
            parse_with_port(&allowed).map_err(|reason| anyhow!("--allow: {reason}"))?;
        if ["localhost", "127.0.0.1"].contains(&host.to_string().as_str()) {
            print::note(&format!(
                "in the sandbox, {host} is the sandbox itself; this machine is {HOST_MACHINE}"
            ));
            profile
                .egress
                .push(EgressGrant::new(HostPattern::Exact(Host::Name(HOST_MACHINE.into())), port));
        }
        profile.egress.push(EgressGrant::new(host, port));
    }
    grants.secret.iter().try_for_each(|flag| add_secret(&mut profile, flag))?;
    if let (Some(own), Some(asked)) = (&profile.agent, &grants.agent)
        && own != asked
    {
        bail!("the profile has the preset {own}, and --agent cannot take that away; remove one");
    }
    // After the flags, so that it leaves alone a key that they have dealt with.
    let asked = grants.agent.as_deref().filter(|name| *name != agents::NONE);
    let agent = asked
        .or(profile.agent.as_deref())
        .map(|name| Agent::named(name, &grants.command))
        .transpose()?;
    if let Some(agent) = agent.as_ref().filter(|_| asked.is_some()) {
        agent.add_to(&mut profile)?;
    }
    let mut secrets = HashMap::new();
    sources.extend(grants.mcp_config.as_deref().and_then(protected::as_given));
    let mcp_config = grants
        .mcp_config
        .map(|path| mcp_config::take(&path, &grants.mcp_allow, &mut profile, &mut secrets))
        .transpose()?;
    let json = profile.to_json().map_err(|reason| anyhow!(reason))?;
    if signed.is_some() && unchanged.as_ref() != Ok(&json) {
        print::note(
            "the flags change a signed profile, so only an owner of its scope can run this",
        );
    }
    Ok(Effective {
        profile,
        agent,
        signed: signed.filter(|_| unchanged == Ok(json)),
        secrets,
        mcp_config,
        sources,
    })
}
