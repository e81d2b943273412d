//! What a run's workspace needs before the run starts: a store, and perhaps a private copy.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use redoubt_model::profile::Profile;
use redoubt_proto::run_event::Kind;
use redoubt_workspace::tree::serves_others;
use tonic::Status;

use crate::{
    Runner,
    output::{Events, event},
    run::Run,
    view::View,
    workspace::{Store, blocking, copy},
};

/// A copy that takes this long is told of, and then as often as `STILL_COPYING`.
const SLOW_COPY: Duration = Duration::from_secs(2);
const STILL_COPYING: Duration = Duration::from_secs(10);

/// `container_user` is whom a container runs as, since its mounts cannot map ids.
pub fn require_owner(container_user: Option<u32>) -> Result<()> {
    ensure!(
        serves_others()
            || container_user.is_none_or(|user| user == rustix::process::geteuid().as_raw()),
        "a review in a container needs a runner that is root, or that owns the workspace"
    );
    Ok(())
}

/// Gives the run's store if it needs one. Nothing is made yet.
pub fn plan(
    runner: &Runner,
    (run, profile): (&str, &Profile),
    credentials: (String, String),
    container_user: Option<u32>,
    view: &mut View,
    notes: &mut Vec<String>,
) -> Result<Option<Store>> {
    let (host, unguarded) = (&runner.host, runner.host.cannot_guard());
    let mut copied = profile.filesystem.review.then(|| view.working_directory.clone());
    if let Some(cause) =
        unguarded.filter(|_| copied.is_none() && view.writes_to_the_host(&view.working_directory))
    {
        notes.push(format!("the run works on a private copy, since {cause}. Its changes wait for `redoubt diff --apply`"));
        copied =
            view.writable_roots().into_iter().find(|root| view.working_directory.starts_with(root));
        view.narrow_to_the_workspace();
    }
    if let Some(root) = &copied {
        require_owner(container_user)?;
        view.review_in(root, copy::tree_in(&host.reviews.join(run)))?;
    }
    unguarded.map(|cause| view.refuse_what_needs_a_guard(cause)).transpose()?;
    let is_needed =
        view.needs_guard() || profile.tool_servers.values().any(|it| !it.read.is_empty());
    let workspace = copied.unwrap_or_else(|| view.workspace.clone());
    Ok(is_needed.then(|| Store::new(host, run, workspace, credentials, view.guard_plan())))
}

/// It returns soon after the run is ended, and only once it has stopped writing.
pub async fn furnish(run: &Arc<Run>, events: Option<&Events>) -> Result<(), Status> {
    let own = run.clone();
    let work = blocking(move || {
        if let Some(store) = &own.store {
            store.begin()?;
            if own.has_private_copy() {
                let Store { copy_folder: folder, workspace, plan, token, profile, .. } = store;
                copy::Order {
                    folder,
                    workspace,
                    skipped: own.view.withheld(),
                    plan,
                    token,
                    profile,
                }
                .make(&own.over)?;
            }
        }
        own.gauges.start(&own.view, &own.profile);
        Ok(())
    });
    let tell = async {
        let Some(events) = events else { return std::future::pending().await };
        let mut ticks =
            tokio::time::interval_at(tokio::time::Instant::now() + SLOW_COPY, STILL_COPYING);
        loop {
            tokio::select! {
                () = events.closed() => break run.end(crate::run::Cause::Disconnected),
                _ = ticks.tick(), if run.has_private_copy() => drop(events.try_send(event(Kind::Note("copying the workspace".into())))),
            }
        }
        std::future::pending().await
    };
    tokio::select! { done = work => done, never = tell => never }
}
