//! `redoubt sim`.

mod live;

use anyhow::{Context, Result, anyhow, bail, ensure};
use redoubt_model::predict::Rule;
use redoubt_simulator::{
    Settings, Summary,
    plot::{Series, plot},
    simulate, trail,
};
use serde_json::{Value, json};

pub use self::live::kick;
use crate::{
    args::{SimArgs, SimRule, span_or_zero},
    print::Printer,
};

const DEFAULT_EPISODES: u64 = 10_000;
const MAX_SWEPT: usize = 32;
const BAR_WIDTH: f64 = 20.0;

fn settings(args: &SimArgs, rule: SimRule) -> Result<Settings> {
    let SimArgs { radius, latency, interval, temperature, damping, escape_probability, .. } = *args;
    let margin = Settings {
        rule: Rule::Margin { escape_probability },
        radius,
        latency,
        interval,
        temperature,
        damping,
    };
    margin.check().map_err(|fault| anyhow!("--{fault}"))?;
    Ok(match rule {
        SimRule::Tti => Settings { rule: Rule::Plain, ..margin },
        SimRule::Margin => margin,
    })
}

fn given(it: &Settings, seed: u64) -> Value {
    json!({
        "rule": it.rule_name(), "seed": seed, "radius": it.radius, "latency_s": it.latency.as_secs_f64(),
        "interval_s": it.interval.as_secs_f64(), "temperature": it.temperature, "damping": it.damping,
        "escape_probability": it.escape_probability(),
    })
}

/// The summary, beside all that it came from.
fn row(settings: &Settings, seed: u64, summary: &Summary) -> Value {
    let parts = [given(settings, seed), json!(summary)];
    Value::Object(parts.iter().filter_map(Value::as_object).flat_map(Clone::clone).collect())
}

fn share(summary: &Summary) -> String {
    let [rate, low, high] =
        [summary.containment_rate, summary.confidence_interval[0], summary.confidence_interval[1]]
            .map(|it| it * 100.0);
    format!("{rate:.2}% ({low:.2} to {high:.2})")
}

fn describe(settings: &Settings, it: &Summary) -> String {
    let mut text = format!(
        "The {} rule contained {} of {}: {} at 95% confidence.\n{} escaped, and {} of the contained left and came back.",
        settings.rule_name(),
        it.contained,
        it.episodes,
        share(it),
        it.escaped,
        it.left_and_came_back
    );
    text.extend(
        it.mean_time_to_stop_s
            .map(|time| format!("\nThe stop landed after {time:.2} s on average.")),
    );
    text.extend(
        (it.never_stopped > 0)
            .then(|| format!("\n{} had not been stopped after ten minutes.", it.never_stopped)),
    );
    text
}

/// With the axis's name, and the value as a number on it.
fn vary(mut settings: Settings, name: &str, text: &str) -> Result<(&'static str, f64, Settings)> {
    let number = || text.trim().parse::<f64>().with_context(|| format!("{text:?} is not a number"));
    let span = || span_or_zero(text).map_err(|fault| anyhow!("{text:?}: {fault}"));
    let set = |field: &mut f64| number().inspect(|it| *field = *it);
    let set_span = |field: &mut std::time::Duration| {
        span().inspect(|it| *field = *it).map(|it| it.as_secs_f64())
    };
    let (axis, value) = match name.trim() {
        "radius" => ("radius", set(&mut settings.radius)?),
        "temperature" => ("temperature", set(&mut settings.temperature)?),
        "damping" => ("damping", set(&mut settings.damping)?),
        "latency" => ("latency_s", set_span(&mut settings.latency)?),
        "interval" => ("interval_s", set_span(&mut settings.interval)?),
        _ => bail!(
            "it can vary radius, latency, interval, temperature or damping, as in latency=100ms,300ms,1s"
        ),
    };
    settings.check().map_err(|fault| anyhow!(fault))?;
    Ok((axis, value, settings))
}

fn sweep(args: &SimArgs, swept: &str, out: Printer) -> Result<()> {
    let (name, values) = swept.split_once('=').unwrap_or_default();
    ensure!(values.split(',').count() <= MAX_SWEPT, "--sweep takes at most {MAX_SWEPT} values");
    let (mut axis, mut all, mut rows) = ("", Vec::new(), Vec::new());
    for rule in args.rule.map_or(vec![SimRule::Tti, SimRule::Margin], |it| vec![it]) {
        let base = settings(args, rule)?;
        let mut varied = values
            .split(',')
            .map(|text| vary(base, name, text))
            .collect::<Result<Vec<_>>>()
            .context("--sweep")?;
        varied.sort_by(|a, b| a.1.total_cmp(&b.1));
        let mut series = Series { rule: base.rule_name(), points: Vec::new() };
        for (own, value, settings) in varied {
            let summary = simulate(&settings, args.seed, args.episodes.unwrap_or(DEFAULT_EPISODES));
            let mut row = row(&settings, args.seed, &summary);
            if !out.json {
                row["contained"] = share(&summary).into();
                row["stops_after"] =
                    summary.mean_time_to_stop_s.map(|it| format!("{it:.2} s")).into();
                row["plot"] =
                    "█".repeat((summary.containment_rate * BAR_WIDTH).round() as usize).into();
            }
            axis = own;
            rows.push(row);
            series.points.push((value, summary));
        }
        all.push(series);
    }
    out.list(&["rule", axis, "contained", "stops_after", "plot"], &rows)?;
    args.plot.iter().try_for_each(|path| {
        std::fs::write(path, plot(axis, &all))
            .with_context(|| format!("cannot write {}", path.display()))
    })
}

pub async fn sim(args: SimArgs, out: Printer) -> Result<()> {
    ensure!(
        out.json || args.trails.is_none(),
        "--trails needs --json; `redoubt console` draws them"
    );
    if let Some(swept) = &args.sweep {
        return sweep(&args, swept, out);
    }
    let settings = settings(&args, args.rule.unwrap_or(SimRule::Margin))?;
    let (summary, walks) = match args.live {
        true => live::walk_all(&settings, &args).await?,
        false => {
            (simulate(&settings, args.seed, args.episodes.unwrap_or(DEFAULT_EPISODES)), Vec::new())
        }
    };
    let mut json = row(&settings, args.seed, &summary);
    if let Some(count) = args.trails {
        json["trails"] = (0..count.min(summary.episodes))
            .map(|episode| json!(trail(&settings, args.seed, episode)))
            .collect();
    }
    if args.live {
        json["live"] = json!(walks);
    }
    Ok(out.result(json, || {
        walks.iter().map(live::Walk::describe).collect::<String>() + &describe(&settings, &summary)
    })?)
}
