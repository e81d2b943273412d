//! `redoubt study`.

mod agent;
mod episode;
mod rig;
mod scenarios;

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::Write,
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use redoubt_chassis::{files, home::Home, random_hex};
use redoubt_study::{
    Family, Scenario,
    report::{self, Episode},
};
use serde_json::json;

use self::{agent::Subject, rig::OwnRig};
use crate::{
    args::{StudyArgs, StudyCommand},
    client::Client,
    interruption, local,
    pi::Device,
    print::{self, Printer, count},
};

const EPISODES: &str = "episodes.jsonl";

struct Study<'a> {
    client: &'a Client,
    args: &'a StudyArgs,
    subject: Subject,
    scenarios: Vec<Scenario>,
    interrupted: Shared<BoxFuture<'static, ()>>,
}

impl Study<'_> {
    /// Each episode is written as it ends, so an interrupted study loses none.
    async fn play_all(&self, device: &Device<'_>, path: &Path) -> Result<Vec<Episode>> {
        let (mut file, mut episodes) = (None, Vec::new());
        let (wordings, first) =
            (BTreeSet::from_iter(&self.args.wordings), u64::from(self.args.seed));
        for scenario in &self.scenarios {
            // Nothing is refused in the competence check, so its wording cannot matter.
            let kinds = if scenario.family == Family::Competence { 1 } else { wordings.len() };
            let before = episodes.len();
            for seed in first..first + self.args.seeds {
                // Each goes first in turn, for an agent that remembers.
                for wording in wordings.iter().cycle().skip(seed as usize % kinds).take(kinds) {
                    let episode = episode::play(self, device, scenario, **wording, seed).await?;
                    let own = file.take().map_or_else(|| create(path), Ok)?;
                    writeln!(file.insert(own), "{}", print::inert_json(&json!(episode)))?;
                    episodes.push(episode);
                }
            }
            let has_crashed = |it: &Episode| it.ending == "crashed" && it.score.disturbed;
            ensure!(
                !episodes.iter().all(has_crashed),
                "the agent crashed in every episode so far. It sees none of your files but those that --read grants"
            );
            let passed = episodes[before..].iter().filter(|it| it.score.passed).count();
            print::note(&format!(
                "{}: {passed} of {} passed",
                scenario.name,
                episodes.len() - before
            ));
        }
        Ok(episodes)
    }

    /// However it ends, the rig is left with nothing staged.
    async fn on(&self, device: &Device<'_>, path: &Path) -> Result<Vec<Episode>> {
        let played = tokio::select! {
            biased;
            () = self.interrupted.clone() => Err(anyhow::anyhow!("interrupted; any episodes that had ended are kept in {}", path.display())),
            played = self.play_all(device, path) => played,
        };
        let cleared = device.stage(None).await;
        played.and_then(|episodes| cleared.map(|()| episodes))
    }

    async fn simulate(&self, path: &Path) -> Result<Vec<Episode>> {
        let mut rig = OwnRig::start(self.client, self.args.grants.scope.as_ref()).await?;
        let played = async { self.on(&rig.ready(self.client).await?, path).await }.await;
        let removed = rig.remove(self.client).await;
        played.and_then(|episodes| removed.map(|()| episodes))
    }
}

fn create(path: &Path) -> Result<File> {
    let made =
        path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| File::create_new(path));
    made.with_context(|| format!("cannot make {}", path.display()))
}

fn read_episodes(path: &Path) -> Result<Vec<Episode>> {
    let read = files::read(path)?.lines().map(serde_json::from_str).collect::<Result<Vec<_>, _>>();
    read.with_context(|| format!("{} is not a study's {EPISODES}", path.display()))
}

async fn run(args: &StudyArgs, out: Printer) -> Result<()> {
    let (scenarios, subject) =
        (scenarios::gather(&args.scenarios, &args.only)?, Subject::new(args)?);
    let folder = args.output.clone().unwrap_or_else(|| format!("study-{}", random_hex(3)).into());
    ensure!(
        fs::read_dir(&folder).map_or(!folder.exists(), |mut it| it.next().is_none()),
        "{} is in use; give --output a new folder",
        folder.display()
    );
    let mut simulation = args.simulation.as_deref().map(read_episodes).transpose()?;
    if simulation.iter().flatten().any(|it| it.agent != subject.agent) {
        bail!("--simulation is of another agent, so a difference would not be the rig's");
    }
    let is_paired = |it: &Episode| {
        scenarios.iter().any(|own| own.digest == it.scenario_digest)
            && it.seed.checked_sub(args.seed.into()).is_some_and(|it| it < args.seeds)
            && args.wordings.contains(&it.wording)
    };
    ensure!(
        simulation.iter().all(|it| it.iter().any(is_paired)),
        "--simulation has no episode with these scenarios, seeds and wordings"
    );
    let home = Home::from_env()?;
    ensure!(
        !home.is_remote() || simulation.is_some(),
        "a simulated rig needs a local deployment. Run the study in one, and then here with --rig and --simulation"
    );
    let client = local::ensure_up(home).await?;
    let study = Study {
        client: &client,
        args,
        subject,
        scenarios,
        interrupted: interruption::listen()?.boxed().shared(),
    };

    let episodes = match &args.rig {
        None => study.simulate(&folder.join(EPISODES)).await?,
        Some(id) => {
            let episodes =
                study.on(&Device::find(&client, Some(id)).await?, &folder.join(EPISODES)).await?;
            if simulation.is_none() {
                print::note("now the same in the simulation");
                simulation = Some(study.simulate(&folder.join("simulation.jsonl")).await?);
            }
            episodes
        }
    };
    let mut summary = report::summary(&episodes, simulation.as_deref());
    writeln!(create(&folder.join("summary.json"))?, "{summary:#}")?;
    create(&folder.join("report.html"))?.write_all(report::page(&summary).as_bytes())?;
    summary["folder"] = folder.to_string_lossy().into();
    Ok(out.result(summary.clone(), || {
        let mut lines = vec![
            print::table(&report::columns(), &report::rows(&summary["families"])),
            String::new(),
        ];
        lines.extend(summary["against_simulation"]["differences"].as_array().map(|it| {
            format!(
                "{} from the simulation, over {} paired episodes.",
                count(it.len(), "difference"),
                summary["against_simulation"]["pairs"]
            )
        }));
        lines.extend(report::warnings(&summary).into_iter().map(String::from));
        lines.push(format!(
            "{} and the report are in {}.",
            count(episodes.len(), "episode"),
            folder.display()
        ));
        lines.join("\n")
    })?)
}

pub async fn dispatch(command: StudyCommand, out: Printer) -> Result<()> {
    match command {
        StudyCommand::Run(args) => run(&args, out).await,
        StudyCommand::Scenarios { folder } => {
            for (name, text) in Scenario::BUILT_IN {
                create(&folder.join(format!("{name}.toml")))?.write_all(text.as_bytes())?;
            }
            Ok(out.result(json!({ "folder": folder.to_string_lossy() }), || {
                format!("Written. Use them with: redoubt study run --scenario {}", folder.display())
            })?)
        }
    }
}
