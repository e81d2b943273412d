//! Processes that outlive the command which starts them.

use std::{
    env,
    ffi::OsString,
    fs::{self, File},
    io::{Read, Seek, SeekFrom},
    path::Path,
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use redoubt_chassis::{config::Config, files, home::Home};
use redoubt_model::identity::Service;
use rustix::process::{Pid, Signal, kill_process};
use tokio::{
    process::Command,
    task::JoinHandle,
    time::{Instant, sleep},
};

/// A log past this size is set aside when its process next starts.
const MAX_LOG_BYTES: u64 = 16 << 20;
/// Besides the settings, all that a daemon gets of the caller's environment, which may be full of secrets.
const INHERITED: [&str; 6] = [
    "PATH",
    "HOME",
    "XDG_STATE_HOME",
    "XDG_RUNTIME_DIR",
    "DBUS_SESSION_BUS_ADDRESS",
    "REDOUBT_LOG",
];

/// A command in a session of its own, with its output in the log of `name`.
pub fn command(home: &Home, name: &str, words: &[OsString]) -> Result<Command> {
    let log = home.log(name);
    files::make_private_dir(log.parent().unwrap_or(home.path()))?;
    if fs::metadata(&log).is_ok_and(|log| log.len() > MAX_LOG_BYTES) {
        fs::rename(&log, log.with_extension("log.old"))?;
    }
    let log = File::options().create(true).append(true).open(log)?;
    let mut command = Command::new("setsid");
    command.args(words).current_dir("/").stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
    command
        .env_clear()
        .envs(INHERITED.into_iter().filter_map(|name| Some((name, env::var_os(name)?))));
    command.env("REDOUBT_HOME", home.path()).envs(Config::variables());
    Ok(command)
}

/// The handle finishes when the process does.
pub fn start(home: &Home, name: &str, words: &[OsString]) -> Result<JoinHandle<()>> {
    let mut child = command(home, name, words)?
        .spawn()
        .context("cannot run setsid, which is part of util-linux")?;
    Ok(tokio::spawn(async move { drop(child.wait().await) }))
}

/// This program, even after an upgrade has put another in its place.
pub fn program() -> Result<OsString> {
    let path = Some(env::current_exe()?).filter(|it| it.exists());
    Ok(path.map_or_else(|| format!("/proc/{}/exe", std::process::id()).into(), Into::into))
}

pub fn serve(home: &Home, service: Service) -> Result<JoinHandle<()>> {
    let mut words = if service == Service::Runner { in_own_cgroup() } else { Vec::new() };
    words.extend([program()?, "serve".into(), service.name().into()]);
    start(home, service.name(), &words)
}

/// The words that start a program alone in a delegated cgroup, where systemd will give one. On
/// cgroup v2, limits can be set only beneath such a group.
pub fn in_own_cgroup() -> Vec<OsString> {
    if !Path::new("/run/systemd/system").exists() {
        return Vec::new();
    }
    let manager = if rustix::process::geteuid().is_root() { "--system" } else { "--user" };
    // Without the second property, one run's memory limit would have systemd stop the whole scope.
    let scope = [
        "systemd-run",
        manager,
        "--scope",
        "--quiet",
        "--collect",
        "--property=Delegate=yes",
        "--property=OOMPolicy=continue",
    ];
    let works = |words: &&[&str]| {
        let mut trial = std::process::Command::new("timeout");
        trial
            .arg("5")
            .args(*words)
            .arg("true")
            .stdin(Stdio::null())
            .output()
            .is_ok_and(|ran| ran.status.success())
    };
    // An older systemd neither knows that property for a scope nor needs it.
    [&scope[..], &scope[..scope.len() - 1]]
        .into_iter()
        .find(works)
        .unwrap_or_default()
        .iter()
        .map(OsString::from)
        .collect()
}

/// A service writes down the number that it has in its own PID namespace. In any other, that number
/// belongs to another process, or to none.
pub fn is_another_process(pid: i32, words: &[&str]) -> bool {
    let Ok(line) = fs::read(format!("/proc/{pid}/cmdline")) else { return true };
    let has = |word: &str| line.split(|byte| *byte == 0).any(|own| own == word.as_bytes());
    // A process that is ending has no command line.
    let is_the_service = line.is_empty() || words.iter().all(|word| has(word));
    // `/proc` may be that of an outer namespace.
    let namespace = |process: &str| fs::read_link(format!("/proc/{process}/ns/pid")).ok();
    let namespaces = namespace(&pid.to_string()).zip(namespace("self"));
    !is_the_service || namespaces.is_some_and(|(its, own)| its != own)
}

/// Asks with `signal`, and after `patience` kills. Returns whether it was running.
pub async fn stop(
    pid: impl Fn() -> Option<i32>,
    signal: Signal,
    patience: Duration,
) -> Result<bool> {
    let Some(process) = pid().and_then(Pid::from_raw) else { return Ok(false) };
    for signal in [signal, Signal::KILL] {
        let _ = kill_process(process, signal).and_then(|()| kill_process(process, Signal::CONT));
        let deadline = Instant::now() + patience;
        while Instant::now() < deadline {
            if pid() != Some(process.as_raw_pid()) {
                return Ok(true);
            }
            sleep(super::POLL).await;
        }
    }
    ensure!(pid().is_none(), "process {} does not end", process.as_raw_pid());
    Ok(true)
}

pub fn last_words(home: &Home, name: &str) -> String {
    let (path, mut tail) = (home.log(name), Vec::new());
    if let Ok(mut log) = File::open(&path) {
        let _ = log.seek(SeekFrom::End(-2048));
        let _ = log.read_to_end(&mut tail);
    }
    let tail = String::from_utf8_lossy(&tail);
    let lines: Vec<_> = tail.lines().collect();
    format!("{} ends:\n  {}", path.display(), lines[lines.len().saturating_sub(6)..].join("\n  "))
}
