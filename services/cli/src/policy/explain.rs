//! `policy explain`, by the same functions as the doors.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use redoubt_model::{
    host::{Host, parse_with_port},
    policy::{
        Denial, Ruling,
        egress::{self, Seen},
        guardrails::Subject,
        tools::{self, Offer},
    },
    profile::Profile,
    tool_name,
    url::{Method, Url},
};
use serde_json::{Value, json};

use super::{DENIED, guardrails};
use crate::print::Printer;

const HELD: u8 = 4;

/// The profile's word, what guardrails are to judge, and what else would be checked.
type Judged = Result<(Ruling, Subject, &'static str), Denial>;

fn judge(profile: &Profile, target: &str, args: &str, method: &Method) -> Result<Judged> {
    let is_url = target.contains("://");
    if let Some((server, tool)) = tool_name::split(target).filter(|_| !is_url) {
        let args: Value = serde_json::from_str(args).context("--args is not JSON")?;
        ensure!(args.is_object(), r#"--args takes an object, as in '{{"path": "a"}}'"#);
        let (judged, args) =
            (tools::judge(profile, Offer::Tool, server, tool, &args), Arc::new(args));
        return Ok(judged.map(|it| (it.ruling, Subject::of_tool(profile, server, tool, &args), "")));
    }
    if let Some(grant) =
        profile.tools.first().filter(|_| target.contains('_') && !target.contains(['.', ':']))
    {
        bail!("name a tool as the agent sees it, with its server: {}__{target}", grant.server);
    }
    let url = match is_url {
        true => target.parse(),
        false => parse_with_port::<Host>(target).map(|(host, port)| Url {
            secure: true,
            host,
            port: port.unwrap_or(443),
            target: "/".into(),
        }),
    };
    let url = url.map_err(|reason| anyhow!(reason))?;
    Ok(egress::decide(&profile.egress, &url.host, url.port).and_then(|route| {
        let request =
            (route.inspected || !url.secure).then(|| Seen::new(method.as_str(), url.path()));
        let ruling = egress::judge(profile, "", &url.host, url.port, request.as_ref())?.ruling;
        let proviso =
            if route.address.is_some() { "" } else { ", if its name passes the address check" };
        Ok((
            ruling,
            Subject { place: Some((url.host, url.port)), request, ..Subject::default() },
            proviso,
        ))
    }))
}

pub async fn explain(
    profile: &Profile,
    target: &str,
    args: &str,
    method: &Method,
    out: Printer,
) -> Result<u8> {
    let (judged, standing) =
        (judge(profile, target, args, method)?, guardrails::over(&profile.scope).await);
    let judged = judged.and_then(|(mut ruling, subject, proviso)| {
        let subject = Subject { effect: ruling.effect, ..subject };
        for (order, rules) in &standing {
            ruling.holds.extend(rules.judge(&order.id, &subject)?);
        }
        Ok((ruling, proviso))
    });
    let (json, text, code) = match judged {
        Ok((Ruling { rule, holds, .. }, proviso)) if holds.is_empty() => (
            json!({ "target": target, "decision": "allow", "rule": rule }),
            format!("allow: {target}, by {rule}{proviso}"),
            0,
        ),
        Ok((Ruling { rule, holds, .. }, proviso)) => {
            let reason = holds.join("; ");
            let text = format!(
                "pending: {target}, by {rule}{proviso}. It needs an approval, since {reason}"
            );
            (
                json!({ "target": target, "decision": "pending", "rule": rule, "reason": reason }),
                text,
                HELD,
            )
        }
        Err(Denial { rule, reason, .. }) => {
            let text = format!("deny: {target}, by {rule}: {reason}");
            (
                json!({ "target": target, "decision": "deny", "rule": rule, "reason": reason }),
                text,
                DENIED,
            )
        }
    };
    out.result(json, || text)?;
    Ok(code)
}
