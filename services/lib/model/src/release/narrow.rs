//! A release's profile, as each stage narrows it.

use std::collections::BTreeMap;

use crate::{
    profile::{Filesystem, Profile, Risk, ToolServer},
    token::Mode,
};

impl Profile {
    pub fn in_mode(&self, mode: &Mode) -> Self {
        match mode {
            Mode::Service => self.in_service(),
            Mode::Shadow => {
                // The runner gives it copies of what it may write to, and the gate holds its other writes back.
                let profile = self.in_service();
                Self {
                    filesystem: Filesystem { review: false, ..profile.filesystem },
                    home: None,
                    risk: Risk::High,
                    ..profile
                }
            }
            Mode::Research | Mode::Evaluation => self.in_research(),
            Mode::Job(_) => Self { risk: Risk::Low, ..self.in_research() },
            Mode::Safe => self.sealed(),
        }
    }

    /// Unlike any other run, it may write to its launcher's folder only if its profile says so.
    /// It has nothing of a preset's but the grants, so that it shares no home with the launcher's own agent.
    fn in_service(&self) -> Self {
        let mut profile = Self { agent: None, ..self.clone() };
        profile.filesystem.write.get_or_insert_default();
        profile
    }

    /// No secrets, no hosts, no files of the host's to write, and only simulated tools.
    fn in_research(&self) -> Self {
        let simulated = |(name, server): (&String, &ToolServer)| {
            let stand_in = ToolServer {
                command: server.simulate.clone(),
                read: server.read.clone(),
                ..ToolServer::default()
            };
            (!stand_in.command.is_empty()).then(|| (name.clone(), stand_in))
        };
        let tool_servers: BTreeMap<_, _> = self.tool_servers.iter().filter_map(simulated).collect();
        let tools =
            self.tools.iter().filter(|it| tool_servers.contains_key(&it.server)).cloned().collect();
        Self { tools, tool_servers, builtin_tools: self.builtin_tools, ..self.sealed() }
    }

    /// No doors, and nothing to write to.
    fn sealed(&self) -> Self {
        let (profile, files) = (self.clone(), &self.filesystem);
        let is_read = |path: &String| files.read.contains(path);
        let labels = files
            .labels
            .iter()
            .filter(|it| is_read(it.0))
            .map(|(a, b)| (a.clone(), b.clone()))
            .collect();
        let no_execute = files
            .no_execute
            .iter()
            .filter(|it| is_read(it) || matches!(it.as_str(), "~" | "/tmp"))
            .cloned()
            .collect();
        Self {
            filesystem: Filesystem {
                read: files.read.clone(),
                write: Some(Vec::new()),
                no_execute,
                hide: files.hide.clone(),
                labels,
                ..Filesystem::default()
            },
            risk: Risk::High,
            home: None,
            agent: None,
            pass_env: Vec::new(),
            builtin_tools: Some(false),
            egress: Vec::new(),
            tool_servers: BTreeMap::new(),
            tools: Vec::new(),
            ..profile
        }
    }
}
