//! A real freeze of harmless runs, on the live deployment.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use redoubt_chassis::{orders, random_hex, roster::Enrolment};
use redoubt_model::{
    amount::Span,
    freeze::{Action, Terms, steps},
    profile::{Filesystem, Limits, Profile},
};
use redoubt_proto::{Launch, SignedOrder};
use serde_json::{Value, json};

use crate::{
    args::DrillArgs,
    client::Client,
    freeze::{self, Amended, UNCONFIRMED},
    local,
    print::{self, Printer, count},
    run,
};

/// Canaries end by themselves if the drill is interrupted.
const CANARY_LIFE: Duration = Duration::from_secs(300);
const LAUNCHES_AT_ONCE: usize = 4;

async fn start_canaries(client: &Client, profile: &Profile, each: u16) -> Result<Vec<String>> {
    let launch = Launch {
        command: vec!["sleep".into(), CANARY_LIFE.as_secs().to_string()],
        working_directory: "/".into(),
        ..run::signed_launch(client, profile)?
    };
    let runners = client.runners().await;
    ensure!(!runners.is_empty(), "no runner is on the roster; see `redoubt status`");
    let start = async |runner: &Enrolment| {
        let started = run::detach(client, client.runner(runner), launch.clone()).await;
        started.with_context(|| format!("a canary did not start on {}", runner.id))
    };
    let places = runners.iter().flat_map(|runner| std::iter::repeat_n(runner, each.into()));
    stream::iter(places).map(start).buffer_unordered(LAUNCHES_AT_ONCE).try_collect().await
}

fn describe(report: &Value) -> String {
    let verdict = if report["passed"] == true { "passed" } else { "FAILED" };
    let ms = |row: &Value| row["ms"].as_f64().unwrap_or_default();
    let canaries = count(report["runs"].as_u64().unwrap_or_default() as usize, "canary run");
    let mut lines =
        vec![format!("The drill {verdict}: {canaries}, frozen in {:.0} ms.", ms(report))];
    for step in report["steps"].as_array().into_iter().flatten() {
        let state = if step["confirmed"] == true { "confirmed" } else { "NOT CONFIRMED" };
        lines.push(format!("  {:20} {state} {:6.1} ms", print::cell(&step["name"]), ms(step)));
    }
    lines.extend(report["faults"].as_array().into_iter().flatten().map(print::cell));
    lines.join("\n")
}

pub async fn drill(args: DrillArgs, out: Printer) -> Result<u8> {
    let client = local::ensure_up(redoubt_chassis::home::Home::from_env()?).await?;
    let stopper = freeze::open(&args.order, Client::with_key, out)?;
    let scope = args.scope.child(&random_hex(4)).map_err(|reason| anyhow!(reason))?;
    let profile = Profile {
        scope: scope.clone(),
        image: args.image,
        filesystem: Filesystem { write: Some(Vec::new()), ..Filesystem::default() },
        limits: Limits { wall_time: Some(Span(CANARY_LIFE)), ..Limits::default() },
        ..Profile::default()
    };
    let canaries = start_canaries(&client, &profile, args.runs).await?;

    let reason = if args.order.reason.is_empty() { "a drill" } else { &args.order.reason };
    let terms = |action, drill| Terms {
        drill: Some(drill),
        ..orders::terms(action, scope.clone(), reason)
    };
    let started = Instant::now();
    let jwt = stopper.key.sign(&stopper.deployment, &terms(Action::Freeze, json!({})))?;
    let sent = freeze::send(&stopper, SignedOrder { jwt, receipt: None }, started).await?;

    // A door whose lease ran out has stopped, but a stop that needs that is not in good order.
    let silent =
        sent.confirmations.iter().filter(|it| it.reply != redoubt_model::freeze::Reply::Confirmed);
    let mut faults: Vec<_> = silent.map(|it| format!("{} did not confirm", it.enforcer)).collect();
    faults.extend(sent.stored_ms.is_none().then(|| "freeze did not store the order".to_owned()));
    let runs = client.runs(true).await.unwrap_or_default();
    let has_ended = |id: &String| {
        sent.runs().contains(id) && !runs.iter().any(|it| it.id == *id && it.state != "ended")
    };
    let left = canaries.iter().filter(|id| !has_ended(id)).count();
    faults
        .extend((left > 0).then(|| format!("{} were not seen to end", count(left, "canary run"))));
    faults.truncate(20);
    let mut report = json!({
        "passed": faults.is_empty(), "runs": canaries.len(), "ms": sent.ms,
        "steps": steps(&sent.confirmations, sent.stored_ms), "faults": faults,
    });

    // The thaw carries the report, so it is signed, recorded, and known to every replica.
    let thaw = terms(Action::Thaw { lifts: sent.id.clone() }, report.clone());
    let unrecorded = match freeze::amend(&stopper, &thaw).await {
        Ok(Amended::Done { .. }) => None,
        Ok(Amended::Waiting(notice)) => Some(notice),
        Err(error) => Some(print::explain(&error)),
    };
    if let Some(cause) = &unrecorded {
        print::note(&format!(
            "the drill is not recorded: {cause}. Its freeze stands until: redoubt thaw {}",
            sent.id
        ));
    }
    (report["id"], report["scope"], report["recorded"]) =
        (json!(sent.id), json!(scope), json!(unrecorded.is_none()));
    out.result(report.clone(), || describe(&report))?;
    Ok(if faults.is_empty() && unrecorded.is_none() { 0 } else { UNCONFIRMED })
}
