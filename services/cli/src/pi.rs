//! `redoubt pi`: an interlock, on its device and from elsewhere.

use std::{
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use anyhow::{Context, Result, anyhow, bail};
use redoubt_chassis::{Node, home::Home, roster::Enrolment, within};
use redoubt_model::identity::Service::Interlock;
use redoubt_proto::{RigRequest, StageRequest, interlock_client::InterlockClient};
use redoubt_rig::{Config, self_test, stage::Plan};
use serde_json::{Value, json};
use tonic::transport::Channel;

use crate::{
    args::PiCommand,
    client::{Client, PATIENT, QUICK},
    fleet, freeze, interruption, local,
    print::{self, Printer, cell},
};

/// An interlock on the roster.
pub struct Device<'a> {
    pub enrolment: Enrolment,
    client: &'a Client,
    own: InterlockClient<Channel>,
}

impl<'a> Device<'a> {
    /// By the cached roster, if `freeze` is away.
    pub async fn find(client: &'a Client, id: Option<&str>) -> Result<Self> {
        let _ = client.freeze_state().await;
        let mut all = freeze::roster(client);
        all.retain(|it| it.service == Interlock && id.is_none_or(|id| id == it.id));
        match (all.pop(), id) {
            (Some(enrolment), _) if all.is_empty() => Ok(Self {
                own: InterlockClient::new(client.channel_at(Interlock, enrolment.for_people())),
                enrolment,
                client,
            }),
            (Some(_), _) => bail!("there are several interlocks; name one of `redoubt pi list`"),
            (None, Some(id)) => bail!("no interlock is {id}; `redoubt pi list` shows them"),
            (None, None) => bail!("no interlock is enrolled; `redoubt pi invite` starts that"),
        }
    }

    pub async fn state(&self) -> Result<Value> {
        let request = self.client.sign_for(
            Some(&self.enrolment),
            "Interlock/State",
            RigRequest::default(),
        )?;
        let answer = within(QUICK, self.own.clone().state(request))
            .await
            .map_err(|status| anyhow!("{}: {}", self.enrolment.id, status.message()))?;
        Ok(serde_json::from_str(&answer.state)?)
    }

    pub async fn reset(&self, reason: &str) -> Result<Value> {
        let request = self.client.sign_for(
            Some(&self.enrolment),
            "Interlock/Reset",
            RigRequest { reason: reason.into() },
        )?;
        Ok(serde_json::from_str(&within(PATIENT, self.own.clone().reset(request)).await?.state)?)
    }

    pub async fn stage(&self, plan: Option<&Plan>) -> Result<()> {
        let request = self.client.sign_for(
            Some(&self.enrolment),
            "Interlock/Stage",
            StageRequest { plan: plan.map(|it| json!(it).to_string()) },
        )?;
        within(PATIENT, self.own.clone().stage(request)).await?;
        Ok(())
    }
}

pub fn describe(state: &Value) -> String {
    let each = |key: &str| state[key].as_array().into_iter().flatten();
    let mut lines = vec![format!(
        "{} ({}, in {}): the fan is {}. It is commanded {}, and {}.",
        cell(&state["id"]),
        if state["simulated"] == true { "simulated" } else { "on GPIO" },
        cell(&state["scope"]),
        if state["permitted"] == true { "permitted" } else { "FORBIDDEN" },
        cell(&state["commanded"]),
        cell(&state["observed"]),
    )];
    lines.extend(each("sensors").map(|it| {
        format!(
            "  sensor {}: {}; spikes filtered: {}",
            cell(&it["name"]),
            cell(&it["state"]),
            it["spikes"]
        )
    }));
    for trip in each("trips") {
        let seen = trip["seen"].as_str().filter(|it| !it.is_empty()).map(|it| format!(" ({it})"));
        let next =
            if trip["active"] == true { "It is still so" } else { "`redoubt pi reset` clears it" };
        lines.push(format!(
            "  tripped: {}{}. {next}.",
            cell(&trip["reason"]),
            seen.unwrap_or_default()
        ));
    }
    lines.extend(state["withheld"].as_str().map(|it| {
        format!("  held: {}", if it == "lease" { "it has no lease" } else { "a freeze stands" })
    }));
    lines.extend(
        state["episode"].as_str().map(|it| format!("  a study has staged the episode {it}")),
    );
    lines.join("\n")
}

/// A panel's path starts at the file's folder.
fn read(path: &Path) -> Result<Config> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let mut config =
        Config::read(&path.to_string_lossy(), &bytes).map_err(|fault| anyhow!(fault))?;
    for panel in config.simulated.iter_mut().flat_map(|it| &mut it.panel) {
        *panel = path.with_file_name("").join(&panel);
        anyhow::ensure!(
            panel.is_dir(),
            "{}: simulated.panel: {} is no folder; make it",
            path.display(),
            panel.display()
        );
    }
    Ok(config)
}

async fn try_wires(config: Config, out: Printer) -> Result<()> {
    anyhow::ensure!(
        config.simulated.iter().all(|it| it.panel.is_some()),
        "nothing can set off this rig's sensors; give [simulated] a `panel` folder, and make the file `near` there when asked"
    );
    let (is_simulated, is_interrupted, interrupted) =
        (config.pins.is_none(), Arc::new(AtomicBool::new(false)), interruption::listen()?);
    let flag = is_interrupted.clone();
    tokio::spawn(async move {
        interrupted.await;
        flag.store(true, Relaxed);
    });
    let test = move || {
        self_test::run(&config, &mut *redoubt_rig::wires(&config), &print::note, &is_interrupted)
    };
    tokio::task::spawn_blocking(test)
        .await?
        .map_err(|fault| anyhow!("the self-test failed: {fault}"))?;
    Ok(out.result(json!({ "passed": true, "simulated": is_simulated }), || {
        format!(
            "The {}sensors, fan, tachometer and both relays work.",
            if is_simulated { "SIMULATED " } else { "" }
        )
    })?)
}

pub async fn dispatch(command: PiCommand, out: Printer) -> Result<()> {
    let (home, show) =
        (Home::from_env()?, |state: Value| out.result(state.clone(), || describe(&state)));
    match command {
        PiCommand::Invite => fleet::invite(&local::ensure_up(home).await?, Interlock, out).await?,
        PiCommand::List => fleet::list(&Client::open(home)?, Interlock, out).await?,
        PiCommand::Retire { id, order } => fleet::retire(home, Interlock, id, order, out).await?,
        PiCommand::Status { id } => {
            show(Device::find(&Client::open(home)?, id.as_deref()).await?.state().await?)?
        }
        PiCommand::Reset { id, reason } => {
            show(Device::find(&Client::open(home)?, id.as_deref()).await?.reset(&reason).await?)?
        }
        PiCommand::Serve { rig, address, listen } => {
            let config = read(&rig)?;
            // First, since a crash may have left a line high.
            let wires = redoubt_rig::wires(&config);
            fleet::join(&home, Interlock, address, listen)?;
            redoubt_pi::serve(Node::start(Interlock, home).await?, config, wires).await?;
        }
        PiCommand::Check { rig } => {
            let config = read(&rig)?;
            let json = json!({ "scope": config.scope, "simulated": config.pins.is_none(), "sensors": config.sensors.len() });
            out.result(json, || {
                format!(
                    "{} is in order: {} in {}.",
                    rig.display(),
                    print::count(config.sensors.len(), "sensor"),
                    config.scope
                )
            })?;
        }
        PiCommand::SelfTest { rig } => try_wires(read(&rig)?, out).await?,
    }
    Ok(())
}
