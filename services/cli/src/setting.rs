//! A scope's budgets, tripwires and autonomy are signed orders, and reach every enforcer as a freeze does.

use anyhow::{Result, ensure};
use redoubt_chassis::orders;
use redoubt_model::{freeze::Action, scope::Scope};
use redoubt_proto::StandingFreeze;
use serde_json::Value;

use crate::{client::Client, freeze::amend};

pub struct Setting {
    pub order: StandingFreeze,
    pub scope: Scope,
    pub name: String,
    pub value: Value,
}

/// Those that overlap the caller's scopes.
pub async fn standing(client: &Client) -> Result<Vec<Setting>> {
    let read = |it: redoubt_proto::StandingSetting| {
        let order = it.order?;
        Some(Setting {
            scope: order.scope.parse().ok()?,
            order,
            name: it.name,
            value: serde_json::from_str(&it.value).ok()?,
        })
    };
    Ok(client.freeze_state().await?.settings.into_iter().filter_map(read).collect())
}

/// A null `value` removes it.
pub async fn set(
    client: &Client,
    scope: &Scope,
    name: &str,
    value: Value,
    reason: &str,
) -> Result<()> {
    let earlier =
        standing(client).await?.into_iter().filter(|it| it.scope == *scope && it.name == name);
    let replaces = Vec::from_iter(earlier.map(|it| it.order.id));
    ensure!(
        !value.is_null() || !replaces.is_empty(),
        "{scope} has no such {name}; `redoubt quota`, `monitor`, `autonomy status` and `holdout list` show what stands"
    );
    amend(
        client,
        &orders::terms(
            Action::Set { setting: name.into(), value, replaces },
            scope.clone(),
            reason,
        ),
    )
    .await
    .map(drop)
}
