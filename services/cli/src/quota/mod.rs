//! `redoubt quota`.

mod prices;

use anyhow::{Context, Result, anyhow, ensure};
use redoubt_chassis::{home::Home, within};
use redoubt_model::{
    budget::{Balance, Budget, Measure, Window},
    identity::Service,
    scope::Scope,
};
use redoubt_proto::{BooksRequest, BooksResponse, books_response::Row, quota_client::QuotaClient};
use serde_json::{Value, json};

use crate::{
    args::{Amounts, QuotaCommand},
    client::{Client, PATIENT},
    local,
    print::{self, Printer},
    setting,
};

const COLUMNS: [&str; 9] =
    ["scope", "measure", "per", "limit", "held", "spent", "estimated", "left", "peak"];

pub async fn dispatch(command: Option<QuotaCommand>, out: Printer) -> Result<()> {
    let client = || Client::open(Home::from_env()?);
    match command.unwrap_or(QuotaCommand::Show { scope: "/".into() }) {
        QuotaCommand::Show { scope } => show(&client()?, &scope, out).await,
        QuotaCommand::Set { scope, amounts, per, why } => {
            set(read(&scope, amounts, per)?, &why.reason, out).await
        }
        QuotaCommand::Unset { scope, measure, per, why } => {
            setting::set(
                &client()?,
                &scope,
                &Budget::setting(measure, per),
                Value::Null,
                &why.reason,
            )
            .await?;
            Ok(out.result(
                json!({ "scope": scope, "measure": measure, "per": per, "limit": null }),
                || format!("That budget of {scope} is removed."),
            )?)
        }
        QuotaCommand::Prices(asked) => prices::dispatch(asked, out).await,
    }
}

/// All of them, before any is set.
fn read(
    scope: &Scope,
    Amounts { spend, tokens, tool_calls, requests, egress_bytes, runs }: Amounts,
    per: Window,
) -> Result<Vec<Budget>> {
    ensure!(
        runs.is_none() || per == Window::Total,
        "--runs is how many at once, and takes no --per; set it by itself"
    );
    let given = [
        (Measure::Spend, spend),
        (Measure::Tokens, tokens),
        (Measure::ToolCalls, tool_calls),
        (Measure::Requests, requests),
        (Measure::EgressBytes, egress_bytes),
        (Measure::Runs, runs),
    ];
    let read = |(measure, text): (Measure, String)| {
        // Unquoted, $5 is the shell's fifth argument, and $5.50 leaves .50.
        let hint =
            if measure == Measure::Spend { ". In a shell, put it in single quotes" } else { "" };
        let limit = measure.parse(&text).map_err(|fault| anyhow!("{measure}: {fault}{hint}"))?;
        Ok(Budget { scope: scope.clone(), measure, per, limit })
    };
    given.into_iter().filter_map(|(measure, text)| Some((measure, text?))).map(read).collect()
}

async fn set(budgets: Vec<Budget>, reason: &str, out: Printer) -> Result<()> {
    let client = local::ensure_up(Home::from_env()?).await?;
    for budget in budgets {
        let Budget { scope, measure, per, limit } = &budget;
        ensure!(
            scope.segments().len() != 1 || !scope.to_string().starts_with("run-"),
            "that is a run's id; give its whole scope, as `redoubt ps` shows it"
        );
        setting::set(&client, scope, &Budget::setting(*measure, *per), (*limit).into(), reason)
            .await?;
        let stretch = match (measure, per) {
            (Measure::Runs, _) => "at once".into(),
            (_, Window::Total) => "in total".into(),
            _ => format!("for each {per}"),
        };
        out.result(json!(budget), || {
            format!("{scope}: {measure} up to {} {stretch}.", measure.show(*limit))
        })?;
    }
    Ok(())
}

/// Amounts are whole numbers of `unit` in JSON, and words otherwise.
fn row(Row { budget, balance, resets }: Row, out: Printer) -> Option<Value> {
    let (Budget { scope, measure, per, limit }, it) = (budget?.try_into().ok()?, balance?);
    let left = Balance { limit, held: it.held, spent: it.spent, ..Balance::default() }.left();
    let mut row = json!({ "scope": scope, "measure": measure, "per": per, "unit": measure.unit(), "resets": resets });
    for (key, amount) in
        COLUMNS[3..].iter().zip([limit, it.held, it.spent, it.estimated, left, it.peak])
    {
        row[key] = if out.json { amount.into() } else { measure.show(amount).into() };
    }
    Some(row)
}

async fn show(client: &Client, asked: &str, out: Printer) -> Result<()> {
    let run = Some(asked.to_owned()).filter(|it| it.starts_with("run-") && !it.contains('/'));
    let mut scope = if run.is_some() {
        Scope::ALL
    } else {
        asked.parse().map_err(|fault: String| anyhow!(fault))?
    };
    let standing = setting::standing(client).await?;
    let mut budgets = Vec::from_iter(
        standing.iter().filter_map(|it| Budget::read(&it.scope, &it.name, &it.value)),
    );
    budgets.sort();
    let request = BooksRequest {
        budgets: budgets.iter().map(Into::into).collect(),
        scope: scope.to_string(),
        run: run.clone(),
    };
    let books = within(
        PATIENT,
        QuotaClient::new(client.reach(Service::Quota).await)
            .books(client.sign("Quota/Books", request)?),
    )
    .await;
    let BooksResponse { budgets, runs } =
        books.context("quota does not answer, so crossings with a budget on them are refused")?;
    let scope_of = |row: &Row| row.budget.as_ref()?.scope.parse::<Scope>().ok();
    if let Some(run) = run {
        let live = async {
            client.runs(true).await.ok()?.iter().find(|it| it.id == run)?.scope.parse().ok()
        };
        scope = match runs.first().and_then(scope_of) {
            Some(scope) => scope,
            None => live
                .await
                .context("no run with that id has been counted, or is known to a runner")?,
        };
    }
    let bears =
        |row: &Row| scope_of(row).is_some_and(|own| own.covers(&scope) || scope.covers(&own));
    let is_new = |row: &Row| !budgets.iter().any(|it| it.budget == row.budget);
    let all = budgets.iter().filter(|it| bears(it)).chain(runs.iter().filter(|it| is_new(it)));
    let rows = Vec::from_iter(all.filter_map(|it| row(it.clone(), out)));
    if rows.is_empty() {
        print::note(
            "no budget stands there, and no run there has been counted; `redoubt quota set` makes one",
        );
        return Ok(());
    }
    Ok(out.list(&COLUMNS, &rows)?)
}
