//! What must hold across a profile's keys.

use std::{collections::BTreeMap, fmt, time::Duration};

use super::{
    BUILT_IN, Effect, Profile, ToolGrant,
    check_hosts::{check_egress, check_placeholders, check_source},
    is_working_directory,
};
use crate::{text, tool_name};

pub(super) const MAX_GRANTS: usize = 1024;
pub(super) const MAX_PATHS: usize = 128;
const MAX_TOOL_SERVERS: usize = 32;
const HIGHEST_PORT: u16 = 61_000;
const LONGEST_HOLD: Duration = Duration::from_secs(3600);
const LONGEST_APPROVAL: Duration = Duration::from_secs(7 * 86_400);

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

pub(super) type Checked = Result<(), Problem>;

pub(super) fn require(
    holds: bool,
    parent: &[&str],
    key: &str,
    message: impl Into<String>,
) -> Checked {
    if holds { Ok(()) } else { Err(Problem::at(parent, key, message)) }
}

pub(super) fn at_most(count: usize, limit: usize, parent: &[&str], key: &str) -> Checked {
    require(count <= limit, parent, key, format!("at most {limit} entries are allowed here"))
}

impl Profile {
    pub(super) fn check(&self) -> Checked {
        require(self.version == 1, &[], "version", "this Redoubt reads version = 1")?;
        self.scope.child("run").map_err(|message| Problem::at(&[], "scope", message))?;
        self.check_approvals()?;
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
        let is_name = |name: &String| crate::scope::Scope::ALL.child(name).is_ok();
        require(
            self.agent.iter().all(is_name),
            &[],
            "agent",
            "this is a name from `redoubt agents`",
        )?;
        let files = &self.filesystem;
        for (key, paths) in [
            ("read", &files.read),
            ("write", &files.write.clone().unwrap_or_default()),
            ("no_execute", &files.no_execute),
            ("protect", &files.protect),
            ("hide", &files.hide),
        ] {
            check_paths(paths, &["filesystem"], key)?;
        }
        for (key, globs) in [("protect", &files.protect), ("hide", &files.hide)] {
            require(
                !globs.iter().any(|glob| glob.starts_with('!') || glob.contains(['[', '{', '\\'])),
                &["filesystem"],
                key,
                "a glob has names between `/`, with `*`, `?` and `**`. For `!`, `[`, `{` or `\\`, write each path as a glob of its own",
            )?;
        }
        check_egress(&self.egress, &[])?;
        let is_a_doors = |it: &super::Ingress| {
            it.port.get() > HIGHEST_PORT
                || self.egress.iter().any(|own| own.forward == Some(it.port))
        };
        require(
            !self.ingress.iter().any(is_a_doors),
            &["ingress"],
            "port",
            "choose one up to 61000 that no `forward` has, since the doors have those",
        )?;
        self.check_labels()?;
        check_placeholders(&self.egress, self.env.keys().chain(&self.pass_env), &[])?;
        self.check_tool_servers()?;
        at_most(self.tools.len(), MAX_GRANTS, &[], "tools")?;
        for (position, grant) in self.tools.iter().enumerate() {
            self.check_tool_grant(grant, &["tools", &position.to_string()])?;
        }
        self.check_limits()
    }

    fn check_tool_servers(&self) -> Checked {
        at_most(self.tool_servers.len(), MAX_TOOL_SERVERS, &[], "tool_servers")?;
        for (name, server) in &self.tool_servers {
            tool_name::check_server(name).map_err(|m| Problem::at(&["tool_servers"], name, m))?;
            let path = ["tool_servers", name];
            check_source(server, &path)?;
            check_env(&server.env, &["tool_servers", name, "env"])?;
            check_paths(&server.read, &path, "read")?;
            check_egress(&server.egress, &path)?;
            check_placeholders(&server.egress, server.env.keys(), &path)?;
        }
        Ok(())
    }

    fn check_approvals(&self) -> Checked {
        let approvals = &self.approvals;
        require(approvals.hold.0 <= LONGEST_HOLD, &["approvals"], "hold", "the most is 1h")?;
        let lasts = (Duration::from_secs(1)..=LONGEST_APPROVAL).contains(&approvals.expires.0);
        require(lasts, &["approvals"], "expires", "this is from 1s to 7 days")
    }

    fn check_labels(&self) -> Checked {
        let (files, parent) = (&self.filesystem, ["filesystem", "labels"]);
        at_most(files.labels.len(), MAX_PATHS, &["filesystem"], "labels")?;
        for (path, label) in &files.labels {
            let theirs = self.tool_servers.values().flat_map(|server| &server.read);
            let mut granted = files.read.iter().chain(files.write.iter().flatten()).chain(theirs);
            let is_granted = is_working_directory(path) || granted.any(|it| it == path);
            require(
                is_granted,
                &parent,
                path,
                "no grant has this path; spell it as in `read` or `write`",
            )?;
            let is_allowed = self.jurisdictions.is_empty()
                || label.jurisdiction.iter().all(|it| self.jurisdictions.contains(it));
            require(
                is_allowed,
                &parent,
                path,
                "its jurisdiction is not among `jurisdictions`; add it there",
            )?;
        }
        Ok(())
    }

    fn check_tool_grant(&self, grant: &ToolGrant, path: &[&str]) -> Checked {
        let server = &grant.server;
        if !self.tool_servers.contains_key(server) {
            let hint = match text::near(server, self.tool_servers.keys().map(String::as_str))
                .first()
            {
                _ if server == BUILT_IN => "for Redoubt's own, write builtin_tools = true".into(),
                Some(near) => format!("did you mean {near:?}?"),
                None => "add it, with its command".into(),
            };
            return Err(Problem::at(
                path,
                "server",
                format!("there is no [tool_servers.{server}]; {hint}"),
            ));
        }
        let is_empty =
            [&grant.names, &grant.resources, &grant.prompts].iter().all(|it| it.is_empty());
        require(!is_empty, path, "names", r#"name a tool, or "*" for all"#)?;
        let is_field = |it: &String| {
            !it.contains(['*', '[', '$', ' ', ',']) && !it.split('.').any(str::is_empty)
        };
        require(
            grant.redact.iter().all(is_field),
            path,
            "redact",
            r#"name one field in each entry, as in ["email", "card.number"]"#,
        )?;
        let Some(verify) = &grant.verify else { return Ok(()) };
        let writes = |it: &ToolGrant| {
            it.server == *server && it.effect != Effect::Read && it.names.contains(&verify.tool)
        };
        require(
            !self.tools.iter().any(writes),
            path,
            "verify",
            r#"this tool is granted as a write; name one that only reads, and give its grant effect = "read""#,
        )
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
