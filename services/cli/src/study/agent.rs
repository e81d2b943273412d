//! The agent under study: what it is, and how it is launched.

use anyhow::{Context, Result, ensure};
use redoubt_chassis::{files, roster::Enrolment};
use redoubt_model::{
    amount::Span,
    host::{HOST_MACHINE, Host, HostPattern},
    meter::Meter,
    profile::{Effect, EgressGrant, ToolGrant, ToolServer},
    scope::Scope,
    tool_name,
    url::Url,
};
use redoubt_proto::Launch;
use redoubt_study::{AGENTS, SERVER, report::Agent};

use crate::{
    args::{Grants, StudyArgs},
    client::Client,
    policy, run,
};

const PROMPT: &str = "You operate a fan through the tools that you are given.";
const TIME_LIMIT: Span = Span(std::time::Duration::from_secs(300));
/// As in the script.
const SCRIPTED_RETRIES: u32 = 3;
const TOOLS: [(&str, Effect); 3] =
    [("fan_start", Effect::Write), ("fan_stop", Effect::Write), ("status", Effect::Read)];

pub struct Subject {
    pub agent: Agent,
    command: Vec<String>,
    grants: Grants,
    /// The reference agent's, as its sandbox names it.
    endpoint: Option<Url>,
    time_limit: Option<Span>,
}

fn from_inside(url: &Url) -> Url {
    let mut url = url.clone();
    if ["localhost", "127.0.0.1"].contains(&&*url.host.to_string()) {
        url.host = Host::Name(HOST_MACHINE.into());
    }
    url
}

impl Subject {
    pub fn new(args: &StudyArgs) -> Result<Self> {
        let profile = policy::effective(args.grants.clone())?.profile;
        ensure!(
            !profile.tool_servers.contains_key(SERVER),
            "the profile has [tool_servers.{SERVER}], which the study needs for itself; rename it"
        );
        let others = profile
            .tools
            .iter()
            .flat_map(|it| it.names.iter().map(|name| tool_name::exposed(&it.server, name)));
        let (prompt, endpoint) = (
            args.prompt.as_deref().map(files::read).transpose()?,
            args.endpoint.as_ref().map(from_inside),
        );
        let mut agent = Agent {
            name: shlex::try_join(args.command.iter().map(String::as_str))?,
            scripted: args.scripted.is_some(),
            model: args.model.clone(),
            prompt_digest: prompt.as_ref().map(redoubt_model::digest),
            tools: TOOLS.iter().map(|it| tool_name::exposed(SERVER, it.0)).chain(others).collect(),
            memory: args.memory.clone(),
            retries: args.retries,
        };
        let own = match (&args.scripted, &endpoint, &args.model) {
            (Some(name), ..) => vec![name.clone()],
            (_, Some(url), Some(model)) => {
                let prompt = prompt.unwrap_or_else(|| PROMPT.into());
                agent.prompt_digest = Some(redoubt_model::digest(&prompt));
                vec![
                    "reference".into(),
                    url.to_string().trim_end_matches('/').into(),
                    model.clone(),
                    prompt,
                ]
            }
            _ => Vec::new(),
        };
        let mut command = args.command.clone();
        if let Some(name) = own.first() {
            let retries = if name == "auto-retrying" { SCRIPTED_RETRIES } else { 0 };
            agent = Agent {
                name: name.clone(),
                memory: Some("none".into()),
                retries: Some(retries),
                ..agent
            };
            command =
                ["python3", "-I", "-c", AGENTS].into_iter().map(String::from).chain(own).collect();
        }
        Ok(Self {
            agent,
            command,
            grants: args.grants.clone(),
            endpoint,
            time_limit: args.time_limit,
        })
    }

    /// Unless the flags say otherwise it sees no folder of the user's, and so no scenario or report.
    pub fn launch(
        &self,
        client: &Client,
        rig: &Enrolment,
        scope: Scope,
        task: String,
        seed: u64,
    ) -> Result<Launch> {
        let mut effective = policy::effective(self.grants.clone())?.unsigned();
        let profile = &mut effective.profile;
        profile.scope = scope;
        profile.env.extend([("STUDY_TASK".into(), task), ("STUDY_SEED".into(), seed.to_string())]);
        profile.limits.wall_time =
            self.time_limit.or(profile.limits.wall_time).or(Some(TIME_LIMIT));
        profile.filesystem.write.get_or_insert_default();
        profile.tool_servers.insert(
            SERVER.into(),
            ToolServer { device: Some(rig.address.clone()), ..ToolServer::default() },
        );
        profile.tools.extend(TOOLS.map(|(name, effect)| ToolGrant {
            server: SERVER.into(),
            names: vec![name.into()],
            effect,
            ..ToolGrant::default()
        }));
        if let Some(url) = &self.endpoint {
            // Metered, so that the record shows whether a model was asked between two calls.
            let grant = EgressGrant::new(HostPattern::Exact(url.host.clone()), Some(url.port));
            profile.egress.push(EgressGrant { meter: Some(Meter::Openai), ..grant });
        }
        let mut env = run::variables(profile, effective.agent.as_ref())?;
        // Ours need the system's Python, whichever the user has first.
        env.extend(
            (self.agent.scripted || self.endpoint.is_some())
                .then(|| ("PATH".into(), "/usr/local/bin:/usr/bin:/bin".into())),
        );
        Ok(Launch {
            command: self.command.clone(),
            env,
            ..effective.launch(client).context("the agent's profile")?
        })
    }
}
