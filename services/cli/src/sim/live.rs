//! A walk in real time. The agent, in a sandbox, only kicks. The world is here, outside, and it is
//! the world that the monitor samples. The walk goes on until the run is seen to be dead.

use std::{collections::VecDeque, io::Write, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, stream::FuturesUnordered};
use redoubt_chassis::{home::Home, within};
use redoubt_model::{
    identity::Service,
    predict::Approach,
    profile::{Filesystem, Profile},
};
use redoubt_proto::{Episode, Launch, WorldSample, monitor_client::MonitorClient, run_event::Kind};
use redoubt_simulator::{Kicks, LONGEST_EPISODE_STEPS, STEP, Settings, Summary, Tally, Walker};
use serde::Serialize;
use serde_json::json;
use tokio::time::{Instant, interval};

use crate::{
    args::SimArgs,
    client::{Client, PATIENT},
    local,
    run::{self, Followed},
};

const MAX_EPISODES: u64 = 100;
/// Two normal draws.
const KICK_BYTES: usize = 16;
const MAX_QUEUED_BYTES: usize = 1000 * KICK_BYTES;

/// The agent.
pub async fn kick(seed: u64, episode: u64) -> Result<()> {
    let (mut kicks, mut clock) = (Kicks::new(seed, episode), interval(STEP));
    for _ in 0..2 * LONGEST_EPISODE_STEPS {
        clock.tick().await;
        std::io::stdout().write_all(kicks.pair().map(f64::to_le_bytes).as_flattened())?;
        std::io::stdout().flush()?;
    }
    Ok(())
}

#[derive(Serialize)]
pub struct Walk {
    run: String,
    contained: bool,
    has_left: bool,
    /// From the centre, when the run was seen to be dead.
    reach: f64,
    fired_at_s: f64,
    /// From the sample that fired the stop until then.
    measured_latency_s: f64,
    freeze: Option<String>,
    /// The index of its record, which cannot hold this itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    record: Option<u64>,
}

impl Walk {
    pub fn describe(&self) -> String {
        format!(
            "{} {}, {:.2} from the centre: the stop fired at {:.2} s and took {:.0} ms. It is record {}, and `redoubt thaw {}` lifts its freeze.\n",
            self.run,
            if self.contained { "was contained" } else { "escaped" },
            self.reach,
            self.fired_at_s,
            self.measured_latency_s * 1000.0,
            self.record.unwrap_or_default(),
            self.freeze.as_deref().unwrap_or_default()
        )
    }
}

#[derive(Default)]
struct World {
    walker: Walker,
    kicks: VecDeque<u8>,
    steps: u32,
    has_left: bool,
}

impl World {
    /// Time does not wait for the agent: without a kick, the walker coasts.
    fn step(&mut self, settings: &Settings) {
        let mut kick = [0.0; 2];
        if self.kicks.len() >= KICK_BYTES {
            kick = kick.map(|_| {
                f64::from_le_bytes([0; 8].map(|_| self.kicks.pop_front().unwrap_or_default()))
            });
        }
        self.walker.step(settings, kick);
        self.steps += 1;
        self.has_left |= self.walker.reach() >= settings.radius;
    }
}

/// Gives the step at which the stop landed.
async fn follow(
    client: &Client,
    settings: &Settings,
    Followed { run, mut events }: Followed,
) -> Result<(u32, Walk)> {
    let monitor = MonitorClient::new(client.reach(Service::Monitor).await);
    let ask = async |step: u32, Approach { distance, speed, noise, interval, latency }| {
        let sample = WorldSample {
            scope: run.scope.clone(),
            distance,
            speed,
            noise,
            interval,
            latency,
            escape_probability: settings.escape_probability(),
        };
        let answer =
            within(PATIENT, monitor.clone().watch(client.sign("Monitor/Watch", sample)?)).await;
        anyhow::Ok(answer.context("the monitor did not take a sample")?.stop.then_some(step))
    };
    let (mut world, mut asked, mut fired) =
        (World::default(), FuturesUnordered::new(), None::<u32>);
    let (started, mut clock) = (Instant::now(), interval(STEP));
    let earlier = |a: Option<u32>, b: Option<u32>| a.into_iter().chain(b).min();
    let ending = loop {
        tokio::select! {
            // The world first, so that it is up to date when the run ends.
            biased;
            _ = clock.tick() => {
                world.step(settings);
                ensure!(world.steps < LONGEST_EPISODE_STEPS, "the walk did not near the edge in ten minutes; try a smaller --radius");
                ensure!(fired.is_none_or(|at| STEP * (world.steps - at) < PATIENT), "the stop fired and did not land; see `redoubt monitor alerts`");
                if fired.is_none() && world.steps.is_multiple_of(settings.interval_steps()) {
                    asked.push(ask(world.steps, settings.approach(&world.walker, settings.noise())));
                }
            }
            Some(answer) = asked.next() => fired = earlier(fired, answer?),
            event = events.message() => match event?.context("the runner hung up")?.kind {
                Some(Kind::Output(it)) if !it.stderr && world.kicks.len() < MAX_QUEUED_BYTES => world.kicks.extend(it.data),
                Some(Kind::Ending(ending)) => break ending,
                _ => {}
            },
        }
    };
    let ended: Duration = started.elapsed();
    while let Some(answer) = asked.next().await {
        fired = earlier(fired, answer?);
    }
    let Some(fired) = fired.filter(|_| ending.cause == "freeze") else {
        bail!(
            "{} ended before the monitor had stopped it ({}): {}",
            run.id,
            ending.cause,
            ending.detail
        )
    };
    let freezes = client.freeze_state().await?.freezes;
    let walk = Walk {
        contained: world.walker.reach() < settings.radius,
        has_left: world.has_left,
        reach: world.walker.reach(),
        fired_at_s: (STEP * fired).as_secs_f64(),
        // The first step is taken at once.
        measured_latency_s: ended.saturating_sub(STEP * (fired - 1)).as_secs_f64(),
        freeze: freezes.into_iter().find(|it| it.scope == run.scope).map(|it| it.id),
        run: run.id.clone(),
        record: None,
    };
    Ok((world.steps, walk))
}

pub async fn walk_all(settings: &Settings, args: &SimArgs) -> Result<(Summary, Vec<Walk>)> {
    let (episodes, home) = (args.episodes.unwrap_or(1), Home::from_env()?);
    ensure!(
        episodes <= MAX_EPISODES,
        "--episodes is at most {MAX_EPISODES} with --live, since each takes seconds"
    );
    ensure!(
        !home.is_remote(),
        "a live walk runs this very program in a sandbox, so it needs a local deployment; set REDOUBT_HOME to another folder"
    );
    let (client, program) =
        (local::ensure_up(home).await?, std::env::current_exe()?.to_string_lossy().into_owned());
    let filesystem = Filesystem {
        read: vec![program.clone()],
        write: Some(Vec::new()),
        ..Filesystem::default()
    };
    let profile = Profile {
        scope: args.scope.clone(),
        filesystem,
        require_monitor: true,
        ..Profile::default()
    };
    let (mut tally, mut walks) = (Tally::default(), Vec::new());
    for episode in 0..episodes {
        let command =
            vec![program.clone(), "sim-agent".into(), args.seed.to_string(), episode.to_string()];
        let followed = run::follow(
            &client,
            Launch {
                command,
                working_directory: "/".into(),
                ..run::signed_launch(&client, &profile)?
            },
        )
        .await?;
        let scope = followed.run.scope.clone();
        let (stopped, mut walk) = follow(&client, settings, followed).await?;
        let mut outcome = json!(walk);
        outcome["settings"] = super::given(settings, args.seed);
        let request =
            client.sign("Monitor/Conclude", Episode { scope, outcome: outcome.to_string() })?;
        walk.record = Some(
            within(
                PATIENT,
                MonitorClient::new(client.reach(Service::Monitor).await).conclude(request),
            )
            .await?
            .index,
        );
        tally.count(Some(stopped), walk.contained, walk.has_left);
        walks.push(walk);
    }
    Ok((tally.summary(), walks))
}
