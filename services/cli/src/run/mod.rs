//! `redoubt run`: signs the effective profile, and launches it.

mod attach;
mod clipboard;
mod commits;
mod files;
mod screen;
mod stdio;
mod summary;

use std::{collections::HashMap, env};

use anyhow::{Context, Result, anyhow, bail};
use redoubt_chassis::{home::Home, keys::ProfileSignature};
use redoubt_model::profile::Profile;
use redoubt_proto::{Launch, Route, route::Purpose};

pub use self::{
    attach::{Followed, capture, detach, follow},
    stdio::write_all,
    summary::summarise,
};
use crate::{
    agents::{self, Agent},
    args::{Grants, RunArgs, Versioned},
    client::{Client, user_name},
    local, policy,
    print::{self, Printer},
};

/// The exit code for Redoubt's own refusal, and for a run that it ended.
pub const REFUSED: u8 = 125;
const NOT_FOUND: u8 = 127;
const ENDED: u8 = 137;

/// A field of this process's `/proc` status, as a number.
fn own_status(field: &str, radix: u32) -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix(field)?.trim(), radix).ok())
}

pub fn variables(profile: &Profile, agent: Option<&Agent>) -> Result<HashMap<String, String>> {
    let readable = env::vars_os()
        .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    let wanted = |(name, _): &(String, String)| {
        redoubt_runner::is_ambient(name)
            || profile.pass_env.contains(name)
            || profile.filesystem.user_tools
                && redoubt_runner::TOOL_VARIABLES.contains(&name.as_str())
    };
    let mut variables: HashMap<_, _> = readable.filter(wanted).collect();
    variables.extend(
        profile.pass_env.iter().filter_map(|name| Some((name.clone(), agent?.passed(name)?))),
    );
    // A signed profile has those of its preset that its signer had set.
    let is_optional =
        |name: &String| agent.is_some_and(|agent| agent.preset.pass_env.contains(name));
    match profile.pass_env.iter().find(|name| !variables.contains_key(*name) && !is_optional(name))
    {
        Some(name) => bail!("{name} is to be passed to the run, and is not set; export it first"),
        None => Ok(variables),
    }
}

/// The words between `run` and the command.
fn own_flags(command_words: usize) -> Vec<String> {
    let mut words: Vec<_> =
        env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    words.truncate(words.len().saturating_sub(command_words));
    words.pop_if(|last| last == "--");
    words.into_iter().skip_while(|word| word != "run").skip(1).collect()
}

/// What any launch holds: the profile, signed, and where the caller stands.
pub fn signed_launch(client: &Client, profile: &Profile) -> Result<Launch> {
    let json = profile.to_json().map_err(|reason| anyhow!(reason))?;
    let signature = ProfileSignature { digest: redoubt_model::digest(&json) };
    let here = env::current_dir().context("the working directory is gone")?;
    Ok(Launch {
        signature: client.key.sign(&client.deployment, &signature)?,
        profile: json,
        working_directory: here
            .to_str()
            .context("the working directory's name is not UTF-8")?
            .to_owned(),
        user_name: user_name(),
        user_home: env::home_dir().unwrap_or_default().to_string_lossy().into_owned(),
        caller_state: client.home.path().to_string_lossy().into_owned(),
        traceparent: env::var("TRACEPARENT").ok(),
        ..Launch::default()
    })
}

pub async fn run(mut args: RunArgs, out: Printer) -> Result<u8> {
    // A wrapper that is called as its agent is would otherwise start itself again inside.
    if env::var_os("REDOUBT_RUN").is_some() && std::path::Path::new(redoubt_runner::INIT).exists() {
        bail!(
            "this is already a sandbox, and cannot start another. In a wrapper, name the agent by its full path"
        );
    }
    let holdout =
        args.holdout.iter().map(|it| crate::release::holdout::spelt(it)).collect::<Result<_>>()?;
    let research = args.release.clone().map(|Versioned(it)| Route {
        alias: it.name,
        version: it.version,
        holdout,
        ..Route::default()
    });
    let purpose = if stdio::terminal().is_some() && !args.detach {
        Purpose::Conversation
    } else {
        Purpose::Task
    };
    let routed = args.alias.clone().map(|alias| Route {
        alias,
        key: args.routing_key.clone(),
        purpose: purpose.into(),
        ..Route::default()
    });
    let route = research.or(routed);
    if let (None, None, None, Some(program)) =
        (&route, &args.grants.profile, &args.grants.agent, args.command.first())
    {
        args.grants.agent = agents::matching(program)?;
    }
    launch(args, route, out).await
}

pub async fn launch(args: RunArgs, route: Option<Route>, out: Printer) -> Result<u8> {
    let as_outside = route.is_none();
    let effective =
        policy::effective(Grants { command: args.command.clone(), as_outside, ..args.grants })?;
    let env = variables(&effective.profile, effective.agent.as_ref())?;
    let client = local::ensure_up(Home::from_env()?).await?;
    let runner =
        match &args.runner {
            None => client.default_runner().await,
            Some(id) => {
                let named = client.runners().await.into_iter().find(|runner| runner.id == *id);
                client.runner(&named.with_context(|| {
                    format!("no runner is {id}; `redoubt runners list` shows them")
                })?)
            }
        };
    let mut launch = Launch {
        flags: own_flags(args.command.len()),
        command: args.command,
        route,
        env,
        terminal: stdio::terminal().filter(|_| !args.detach),
        merge_errors: stdio::errors_go_with_output(),
        detach: args.detach,
        umask: own_status("Umask:", 8).map(|mask| mask as u32),
        ..effective.launch(&client)?
    };
    let (profile, agent) = (&effective.profile, effective.agent.as_ref());
    if launch.route.is_none() {
        launch.settings = agents::settings::gather(profile, agent, &launch);
    }
    if let Some(agent) = agent {
        let runs_here = profile.image.is_none()
            && client.config.default_image.is_empty()
            && !client.home.is_remote();
        if let Some(advice) = agent.lacks_program(launch.program()).filter(|_| runs_here) {
            print::note(&advice);
            return Ok(NOT_FOUND);
        }
        agent.check_base_urls(&client).await?;
        agent.equip(&mut launch, profile);
    }
    attach::launch(&client, runner, launch, out).await
}
