//! What an admitted run is to see, and what is to hold it.

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf, sync::Arc};

use anyhow::{Result, anyhow, bail};
use redoubt_chassis::files::is_below;
use redoubt_model::{
    profile::{Profile, Risk},
    text::inert,
    token::RunToken,
};
use redoubt_proto::{Launch, Login};

use crate::{
    Runner,
    cgroup::{FIX, Group},
    container::{self, Containers, Daemon, Image},
    enclosure::Enclosure,
    sandbox::environment,
    view::{Found, View, kept_home},
};

/// The view of a run on this host's own programs.
fn host_view(
    runner: &Runner,
    launch: &Launch,
    profile: &Profile,
    run: &str,
    notes: &mut Vec<String>,
) -> Result<View> {
    let masked = &runner.host.masked_for(launch);
    let mut view = View::plan(
        &profile.filesystem,
        &launch.working_directory,
        &launch.user_home,
        masked,
        true,
    )?;
    match runner.host.system_settings.current() {
        Ok(settings) => view.system_settings = Some(settings),
        Err(error) => notes.push(format!("some programs may not start: {error:#}")),
    }
    if profile.filesystem.user_tools {
        notes.extend(view.show_user_tools(launch.program(), &launch.env)?);
    }
    let env = environment(run, &view, launch, &profile.pass_env, (&profile.env, &[]), true);
    let (program, path) = (launch.program(), env.get("PATH").map_or("", String::as_str));
    // A release starts in its package, which is where a relative path leads.
    let is_in_a_package =
        launch.route.is_some() && program.contains('/') && !program.starts_with('/');
    if !program.is_empty()
        && !is_in_a_package
        && let Found::Hidden { grants, stand_in } = view.find(program, path)
    {
        let (program, command) = (inert(program), command_with(launch, "--read", &grants));
        if !stand_in {
            let more = match profile.filesystem.user_tools {
                true => String::from_iter(notes.iter().map(|note| format!("\n{note}"))),
                false => "\nOr, in the profile: user_tools = true under [filesystem], or extends = [\"agent:NAME\"] for a preset".into(),
            };
            bail!(
                "{program} is installed where the sandbox cannot see it. \
                 This grants its installation and its interpreter:\n\n  {command}\n{more}"
            );
        }
        notes.push(format!(
            "{program} runs with the system's programs, since the sandbox cannot see \
             those earlier on your PATH. For yours:\n  {command}"
        ));
    }
    Ok(view)
}

/// The name of the run's kept home, if it has one. No `home` has a `+`.
pub fn home_name(profile: &Profile, view: &View) -> Option<String> {
    // A hostile repository could poison a home that the runs in another then used. So could a run that
    // may change nothing, for a later one that may.
    let of_workspace = profile.agent.as_ref().filter(|_| view.has_own_home()).map(|agent| {
        let digest = redoubt_model::digest(view.workspace.as_os_str().as_encoded_bytes());
        let writes = view.may_write(&view.working_directory) && !profile.filesystem.review;
        format!("{agent}+{}{}", &digest[..16], if writes { "" } else { "+reading" })
    });
    profile.home.clone().or(of_workspace)
}

fn keep_home(
    runner: &Runner,
    (launch, profile, claims): (&Launch, &Profile, &RunToken),
    is_in_container: bool,
    view: &mut View,
    notes: &mut Vec<String>,
) -> Result<()> {
    let Some(name) = home_name(profile, view) else { return Ok(()) };
    let mut folder = kept_home(&runner.host.homes, &claims.launched_by, &name)?;
    if is_in_container {
        // A container's user is not the runner's. The private folder above keeps others out.
        folder.set_file_name(format!("{name}@{}", container::plan::user_for(view).0));
        fs::create_dir_all(&folder)?;
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o777))?;
    } else if runner.runs.live().iter().any(|other| other.view.keeps_home_in(&folder))
        && !runner.host.has_safe_mount_points()
    {
        notes.push(
            "another run has this kept home, and sharing one safely needs bubblewrap 0.12, so this run's home is not kept".into(),
        );
        return Ok(());
    }
    let has_login = |login: &&Login| {
        is_below(&login.file) && folder.join(&login.file).symlink_metadata().is_ok()
    };
    notes.extend(
        launch.login.iter().filter(|login| !has_login(login)).map(|login| login.advice.clone()),
    );
    view.keep_home_in(folder)
}

pub fn plan(
    runner: &Runner,
    launch: &Launch,
    profile: &Profile,
    claims: &RunToken,
    docker: Option<(Arc<Daemon>, Image)>,
    bundle: Option<String>,
) -> Result<(View, Enclosure, Vec<String>)> {
    let (host, mut notes) = (&runner.host, Vec::new());
    let mut view = match &docker {
        Some((daemon, image)) => {
            container::plan::view((daemon, image), host, launch, profile, &mut notes)?
        }
        None => host_view(runner, launch, profile, &claims.run, &mut notes)?,
    };
    view.can_guard = host.cannot_guard().is_none();
    view.protect(&launch.protected_paths);
    view.give(profile, bundle, launch.mcp_config.as_ref())?;
    for file in
        launch.settings.iter().filter(|file| file.path.strip_prefix("/etc/").is_some_and(is_below))
    {
        view.give_setting(&file.path, &file.text);
    }
    if docker.is_some() {
        view.give_accounts(&launch.user_name, container::plan::user_for(&view));
    }
    if !view.widened_to.is_empty() {
        let folders =
            Vec::from_iter(view.widened_to.iter().map(|it| quoted(&it.to_string_lossy())));
        notes.push(format!("the run may write to all of the repository {}", folders.join(" and ")));
    }
    if let Some(repository) = view.missing_repository() {
        notes.push(format!(
            "git's repository is outside this folder. To let the run commit, add: --write {}",
            quoted(&repository.to_string_lossy())
        ));
    }
    keep_home(runner, (launch, profile, claims), docker.is_some(), &mut view, &mut notes)?;

    let sandboxes = 1 + profile.tool_servers.len() as u32;
    let readers = profile.tool_servers.values().filter(|it| view.can_guard && !it.read.is_empty());
    let guards = if view.has_guard() { sandboxes } else { readers.count() as u32 };
    let (run, limits) = (&claims.run, &profile.limits);
    let group = match docker {
        Some(docker) => {
            Enclosure::Containers(Containers::new(docker, run, &view, limits, sandboxes)?)
        }
        None => Enclosure::Cgroup(
            Group::create(&host.cgroups, run, limits, (sandboxes, guards))
                .map_err(|reason| anyhow!(reason))?,
        ),
    };
    crate::sampling::equip(&mut view, profile, &group, &runner.node)?;
    for key in profile.idle_limits() {
        notes.push(format!(
            "nothing counts against {key}, since no host is metered and no tool has a `price`"
        ));
    }
    if claims.job().is_some() && group.cannot_pause().is_some() {
        notes.push(
            "a freeze will end this job, since it cannot be paused here; `redoubt doctor` says why"
                .into(),
        );
    } else if let Some(cause) = group.cannot_pause().filter(|_| profile.risk == Risk::Low) {
        bail!(
            "a freeze pauses a run with risk = \"low\", and that cannot be enforced here: {cause}. \
             Use risk = \"high\", or {FIX}"
        );
    }
    let missing =
        [("memory", group.memory_bytes().is_none()), ("process", group.processes().is_none())];
    let missing: Vec<_> =
        missing.into_iter().filter(|(_, missing)| *missing).map(|(name, _)| name).collect();
    if !missing.is_empty() {
        notes.push(format!(
            "this run has no default {} limit; `redoubt doctor` says why",
            missing.join(" or ")
        ));
    }
    Ok((view, group, notes))
}

fn quoted(word: &str) -> String {
    shlex::try_quote(word).map_or_else(|_| inert(word), Into::into)
}

/// The caller's own command line, with `flag` added for each path.
fn command_with(launch: &Launch, flag: &str, paths: &[PathBuf]) -> String {
    let added =
        paths.iter().flat_map(|path| [flag.to_owned(), path.to_string_lossy().into_owned()]);
    let words = launch
        .flags
        .iter()
        .cloned()
        .chain(added)
        .chain(["--".to_owned()])
        .chain(launch.command.iter().cloned());
    format!("redoubt run {}", words.map(|word| quoted(&word)).collect::<Vec<_>>().join(" "))
}
