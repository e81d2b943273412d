//! What must hold across a profile's keys.

use std::{collections::BTreeMap, fmt};

use super::{Effect, EgressGrant, Oversight, Profile, ToolGrant, unbuilt};
use crate::{text, tool_name};

const MAX_GRANTS: usize = 1024;
const MAX_PATHS: usize = 128;
const MAX_TOOL_SERVERS: usize = 32;
const MIN_MEMORY: u64 = 8 << 20;
const MAX_PROCESSES: u32 = 1 << 20;

/// A fault, and the key where it lies.
#[derive(Debug)]
pub(super) struct Problem {
    /// Table keys and array positions, outermost first.
    pub path: Vec<String>,
    pub message: String,
}

impl Problem {
    pub fn at(parent: &[&str], key: &str, message: impl Into<String>) -> Self {
        let path = parent.iter().chain([&key]).map(ToString::to_string).collect();
        Self { path, message: message.into() }
    }

    /// The path as `egress[0].host`.
    pub fn key(&self) -> String {
        self.path.iter().fold(String::new(), |key, part| match part.parse::<usize>() {
            Ok(position) => format!("{key}[{position}]"),
            Err(_) if key.is_empty() => part.clone(),
            Err(_) => format!("{key}.{part}"),
        })
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.key(), self.message)
    }
}

type Checked = Result<(), Problem>;

fn require(holds: bool, parent: &[&str], key: &str, message: impl Into<String>) -> Checked {
    if holds { Ok(()) } else { Err(Problem::at(parent, key, message)) }
}

fn at_most(count: usize, limit: usize, parent: &[&str], key: &str) -> Checked {
    require(count <= limit, parent, key, format!("at most {limit} entries are allowed here"))
}

impl Profile {
    pub(super) fn check(&self) -> Checked {
        require(self.version == 1, &[], "version", "this Redoubt reads version = 1")?;
        self.scope.child("run").map_err(|message| Problem::at(&[], "scope", message))?;
        let modes = unbuilt::message("this oversight mode", r#"use "on-the-loop""#);
        require(self.oversight == Oversight::OnTheLoop, &[], "oversight", modes)?;
        let is_image = |name: &String| {
            name.len() <= 512
                && name.starts_with(|c: char| c.is_ascii_alphanumeric())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:@".contains(c))
                && !name.contains("..")
        };
        let image = r#"this is not an image's name, as in "python:3.13-slim""#;
        require(self.image.iter().all(is_image), &[], "image", image)?;
        check_env(&self.env, &["env"])?;
        for name in &self.pass_env {
            check_variable(name).map_err(|message| Problem::at(&[], "pass_env", message))?;
        }
        if let Some(home) = &self.home {
            let plain = crate::scope::Scope::ALL.child(home).is_ok();
            require(plain, &[], "home", "a home is a name such as my-agent, not a path")?;
        }
        let files = &self.filesystem;
        for (key, paths) in [
            ("read", &files.read),
            ("write", &files.write.clone().unwrap_or_default()),
            ("no_execute", &files.no_execute),
        ] {
            check_paths(paths, &["filesystem"], key)?;
        }
        check_egress(&self.egress, &[])?;
        self.check_tool_servers()?;
        at_most(self.tools.len(), MAX_GRANTS, &[], "tools")?;
        for (position, grant) in self.tools.iter().enumerate() {
            self.check_tool_grant(grant, &["tools", &position.to_string()])?;
        }
        let enough = self.limits.memory.is_none_or(|memory| memory.0 >= MIN_MEMORY);
        require(enough, &["limits"], "memory", "a sandbox needs at least 8MiB to start")?;
        let countable = self.limits.processes.is_none_or(|count| count.get() <= MAX_PROCESSES);
        require(countable, &["limits"], "processes", format!("the most is {MAX_PROCESSES}"))
    }

    fn check_tool_servers(&self) -> Checked {
        at_most(self.tool_servers.len(), MAX_TOOL_SERVERS, &[], "tool_servers")?;
        for (name, server) in &self.tool_servers {
            tool_name::check_server(name).map_err(|m| Problem::at(&["tool_servers"], name, m))?;
            let path = ["tool_servers", name];
            let runnable = server.command.first().is_some_and(|program| !program.is_empty())
                && !server.command.iter().any(|word| word.contains('\0'));
            require(runnable, &path, "command", r#"name a program, as in ["mcp-server-git"]"#)?;
            check_env(&server.env, &["tool_servers", name, "env"])?;
            check_paths(&server.read, &path, "read")?;
            check_egress(&server.egress, &path)?;
        }
        Ok(())
    }

    fn check_tool_grant(&self, grant: &ToolGrant, path: &[&str]) -> Checked {
        let server = &grant.server;
        if !self.tool_servers.contains_key(server) {
            let hint =
                match text::near(server, self.tool_servers.keys().map(String::as_str)).first() {
                    Some(near) => format!("did you mean {near:?}?"),
                    None => "add it, with its command".into(),
                };
            return Err(Problem::at(
                path,
                "server",
                format!("there is no [tool_servers.{server}]; {hint}"),
            ));
        }
        require(!grant.names.is_empty(), path, "names", r#"name a tool, or "*" for all"#)?;
        check_obligations(grant.approval, grant.effect, path)
    }
}

/// Whether a profile may set this variable. Those that lead to the doors are the runner's.
pub fn check_variable(name: &str) -> Result<(), String> {
    if name.is_empty() || name.contains(['=', '\0']) {
        return Err(format!("{name:?} is not the name of a variable"));
    }
    let upper = name.to_uppercase();
    let doors =
        ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "REDOUBT_RUN", "REDOUBT_MCP_URL", "HOME"];
    if doors.contains(&upper.as_str()) {
        return Err(format!("Redoubt sets {name} itself; remove it"));
    }
    Ok(())
}

fn check_env(env: &BTreeMap<String, String>, path: &[&str]) -> Checked {
    env.iter().try_for_each(|(name, value)| {
        check_variable(name).map_err(|message| Problem::at(path, name, message))?;
        require(!value.contains('\0'), path, name, "a value cannot hold a NUL")
    })
}

fn check_paths(paths: &[String], parent: &[&str], key: &str) -> Checked {
    at_most(paths.len(), MAX_PATHS, parent, key)?;
    let plain = paths.iter().all(|path| !path.is_empty() && !path.contains('\0'));
    require(plain, parent, key, r#"a path cannot be empty; "." is the working directory"#)
}

fn check_obligations(approval: bool, effect: Effect, path: &[&str]) -> Checked {
    let fix = "remove the grant, or let it run without approval";
    require(!approval, path, "approval", unbuilt::message("approval", fix))?;
    let feature = "the approval that an irreversible effect needs";
    require(effect != Effect::Irreversible, path, "effect", unbuilt::message(feature, fix))
}

fn check_egress(grants: &[EgressGrant], parent: &[&str]) -> Checked {
    at_most(grants.len(), MAX_GRANTS, parent, "egress")?;
    for (position, grant) in grants.iter().enumerate() {
        let index = position.to_string();
        let path = [parent, &["egress", &index]].concat();
        require(
            !grant.ports.is_empty(),
            &path,
            "ports",
            "name a port, or leave this out for [80, 443]",
        )?;
        check_obligations(grant.approval, grant.effect, &path)?;
        let rival = grants[..position].iter().find(|other| {
            other.address.zip(grant.address).is_some_and(|(a, b)| a != b)
                && other.host.overlaps(&grant.host)
                && other.ports.iter().any(|port| grant.ports.contains(port))
        });
        if let Some(rival) = rival {
            let message = format!(
                "the grant for {} sends the same host and port to another address; keep one",
                rival.host
            );
            return Err(Problem::at(&path, "address", message));
        }
    }
    Ok(())
}
