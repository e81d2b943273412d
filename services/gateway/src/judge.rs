//! A call on its way through the gate.

use std::sync::Arc;

use redoubt_gate::{Allowed, Caller, Crossing, Detail, Tab};
use redoubt_model::{
    policy::{
        Denial,
        guardrails::Subject,
        tools::{self, Offer, Permission},
    },
    tool_name,
};
use serde_json::Value;

use crate::{catalog::Catalog, toolbox::Toolbox};

pub struct Judging {
    pub toolbox: Arc<Toolbox>,
    pub offer: Offer,
    /// As the agent knows it.
    pub name: String,
    pub args: Arc<Value>,
    pub cleared: Option<Cleared>,
}

/// A call that policy has allowed.
pub struct Cleared {
    pub catalog: Arc<Catalog>,
    pub server: String,
    /// The server's own name for it.
    pub own: String,
    pub permission: Permission,
}

impl Judging {
    /// A resource keeps its URI, so it goes to the first server that is granted it and lists it, or
    /// else to the first that is granted it.
    async fn server(&self) -> String {
        if self.offer != Offer::Resource {
            return tool_name::split(&self.name)
                .map(|(server, _)| server.to_owned())
                .unwrap_or_default();
        }
        let profile = self.toolbox.caller().profile;
        let granted = Vec::from_iter(
            self.toolbox
                .servers
                .keys()
                .filter(|it| self.offer.is_listed(&profile.tools, it, &self.name)),
        );
        for server in granted.iter().filter(|_| granted.len() > 1) {
            let catalog = self.toolbox.catalog(server).await.ok().flatten();
            if catalog
                .is_some_and(|it| it.listing.resources.iter().any(|it| it["uri"] == *self.name))
            {
                return (*server).clone();
            }
        }
        granted.first().map(|it| (*it).clone()).unwrap_or_default()
    }
}

impl Crossing for Judging {
    type Grant = Cleared;

    async fn decide(&mut self) -> Result<Allowed, Denial> {
        let (server, caller, offer) = (self.server().await, self.toolbox.caller(), self.offer);
        let catalog =
            self.toolbox.catalog(&server).await?.ok_or_else(|| offer.not_granted(&self.name))?;
        let entry =
            (offer != Offer::Resource).then(|| catalog.entry(offer, &self.name)).transpose()?;
        let own = entry.as_ref().map_or(&self.name, |it| &it.own).clone();
        let inputs = (caller.profile.clone(), server.clone(), own.clone(), self.args.clone());
        let judge = move || {
            let (profile, server, own, args) = inputs;
            let permission = tools::judge(&profile, offer, &server, &own, &args)?;
            // Before approval, so that nobody is asked about a call that cannot be made.
            entry.filter(|_| offer == Offer::Tool).map_or(Ok(()), |it| it.validate(&args))?;
            Ok(permission)
        };
        let permission = caller.evaluate(judge).await?;
        let mut allowed = Allowed {
            ruling: permission.ruling.clone(),
            subject: Subject::of_tool(&caller.profile, &server, &own, &self.args),
            detail: vec![("server", server.as_str().into()), ("tool", own.as_str().into())],
        };
        allowed.detail.extend(
            allowed
                .subject
                .place
                .iter()
                .map(|(host, port)| ("destination", format!("{host}:{port}").into())),
        );
        self.cleared = Some(Cleared { catalog, server, own, permission });
        Ok(allowed)
    }

    async fn show(&mut self) -> Result<Option<Value>, Denial> {
        Ok(Some((*self.args).clone()))
    }

    async fn reserve(&mut self, caller: &Caller) -> Result<Tab, Denial> {
        caller.tab_for_call(self.cleared.as_ref().and_then(|it| it.permission.price)).await
    }

    /// While it waited for a person, the server may have been restarted, or the tool changed.
    async fn prepare(self) -> Result<(Cleared, Detail), Denial> {
        let gone = || self.offer.not_granted(&self.name);
        let cleared = self.cleared.ok_or_else(gone)?;
        let catalog = self.toolbox.catalog(&cleared.server).await?.ok_or_else(gone)?;
        (self.offer != Offer::Resource)
            .then(|| catalog.entry(self.offer, &self.name))
            .transpose()?;
        Ok((Cleared { catalog, ..cleared }, Vec::new()))
    }
}
