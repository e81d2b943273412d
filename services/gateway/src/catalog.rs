//! The granted tools of one server, under the names that the agent sees.

use std::collections::{BTreeMap, BTreeSet};

use redoubt_model::{policy::tools, profile::ToolGrant, tool_name};
use rmcp::{
    Peer, RoleClient,
    model::{PaginatedRequestParams, Tool},
};

const MAX_PAGES: usize = 256;
const MAX_TOOLS: usize = 4096;
const MAX_LISTING_BYTES: usize = 16 << 20;

pub struct Catalog {
    pub server: Peer<RoleClient>,
    /// Names in its grants that match none of its tools.
    pub unmatched: Vec<String>,
    /// By exposed name: the server's own name for the tool, and its renamed definition.
    tools: BTreeMap<String, (String, Tool)>,
}

impl Catalog {
    pub async fn fetch(
        server: Peer<RoleClient>,
        name: &str,
        grants: &[ToolGrant],
    ) -> Result<Self, String> {
        let (offered, mut tools) = (list(&server).await?, BTreeMap::new());
        let names: Vec<&str> = offered.iter().map(|tool| &*tool.name).collect();
        let unmatched =
            tools::unmatched(grants, name, &names).into_iter().map(str::to_owned).collect();
        for mut tool in
            offered.into_iter().filter(|tool| tools::is_listed(grants, name, &tool.name))
        {
            let exposed = tool_name::exposed(name, &tool.name);
            let own = std::mem::replace(&mut tool.name, exposed.clone().into()).into_owned();
            if tools.get(&exposed).is_some_and(|(other, _)| *other != own) {
                return Err(format!(
                    "two of its tools would both be called {exposed}; grant only one"
                ));
            }
            tools.insert(exposed, (own, tool));
        }
        Ok(Self { server, unmatched, tools })
    }

    pub fn tools(&self) -> impl ExactSizeIterator<Item = &Tool> {
        self.tools.values().map(|(_, tool)| tool)
    }

    /// The server's own name for a tool.
    pub fn tool(&self, exposed: &str) -> Option<&str> {
        self.tools.get(exposed).map(|(own, _)| own.as_str())
    }
}

async fn list(server: &Peer<RoleClient>) -> Result<Vec<Tool>, String> {
    let (mut tools, mut cursors, mut cursor, mut bytes) = (Vec::new(), BTreeSet::new(), None, 0);
    loop {
        let params =
            cursor.map(|cursor| PaginatedRequestParams::default().with_cursor(Some(cursor)));
        let page = server
            .list_tools(params)
            .await
            .map_err(|error| format!("it did not list its tools: {error}"))?;
        bytes += serde_json::to_vec(&page).map_or(0, |json| json.len());
        tools.extend(page.tools);
        if tools.len() > MAX_TOOLS || cursors.len() >= MAX_PAGES || bytes > MAX_LISTING_BYTES {
            return Err(format!(
                "its tool list passes {MAX_TOOLS} tools, {MAX_PAGES} pages or {} MiB",
                MAX_LISTING_BYTES >> 20
            ));
        }
        let Some(next) = page.next_cursor.filter(|next| !next.is_empty()) else { return Ok(tools) };
        if !cursors.insert(next.clone()) {
            return Err("its tool list never ends: it gave the same cursor twice".into());
        }
        cursor = Some(next);
    }
}
