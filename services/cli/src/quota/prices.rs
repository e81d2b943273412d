//! `redoubt quota prices`.

use std::{
    io::{self, Write},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use redoubt_chassis::{config::Config, files, home::Home, webhook::Sender};
use redoubt_model::{
    meter::{MAX_LIST_BYTES, PriceList, Updates},
    scope::Scope,
    url::Url,
};
use serde_json::{Value, json};

use crate::{
    args::Prices,
    client::Client,
    local,
    print::{self, Printer},
    setting::{self, Setting},
};

const DOWNLOAD_LIMIT: Duration = Duration::from_secs(120);

pub async fn dispatch(asked: Prices, out: Printer) -> Result<()> {
    let Prices { update, reset, convert, scope, why } = asked;
    if let Some(source) = convert {
        return Ok(writeln!(io::stdout(), "{}", read(&source).await?.to_toml()?)?);
    }
    match update {
        Some(source) => put_in_force(read(&source).await?, &scope, &why.reason, out).await,
        None if reset => remove(&scope, &why.reason, out).await,
        None => list(&scope, out).await,
    }
}

async fn download(url: &Url) -> Result<Vec<u8>> {
    ensure!(
        url.secure || url.host.is_loopback(),
        "prices could be changed on the way; use https://"
    );
    let sender = Sender::new(&Config::load(&Home::from_env()?)?)?;
    let request = http::Request::get(&url.target).header("user-agent", "redoubt");
    let (status, body) =
        sender.send_within(url, request, "", (DOWNLOAD_LIMIT, MAX_LIST_BYTES)).await?;
    ensure!(!(300..400).contains(&status), "it answered {status}; give the URL that it leads to");
    ensure!(status == 200, "it answered {status}");
    let too_long = || format!("its answer was cut short, or is over {} MiB", MAX_LIST_BYTES >> 20);
    Ok(body.with_context(too_long)?.into())
}

async fn read(source: &str) -> Result<PriceList> {
    let (name, bytes) = if source.contains("://") {
        let url: Url = source.parse().map_err(|fault: String| anyhow!(fault))?;
        // A query can hold a credential, and the name is recorded.
        let name = Url { target: url.path().into(), ..url.clone() }.to_string();
        let bytes = download(&url).await.with_context(|| format!("cannot fetch {name}"))?;
        (name, bytes)
    } else {
        let bytes = files::read_bounded(source.as_ref(), MAX_LIST_BYTES);
        (source.to_owned(), bytes.with_context(|| format!("cannot read {source}"))?)
    };
    let today = jiff::Timestamp::now().to_zoned(jiff::tz::TimeZone::UTC).date();
    let list = PriceList::read(&name, &bytes, today).map_err(|fault| anyhow!(fault))?;
    if list.left_out > 0 {
        print::note(&format!(
            "left out {} of its entries: only text models with a price for each token, from providers whose hosts Redoubt knows, are taken",
            list.left_out
        ));
    }
    Ok(list)
}

fn in_force(scope: &Scope, standing: &[Setting]) -> Updates {
    Updates::among(scope, standing.iter().map(|it| (&it.scope, &*it.name, &it.value)))
}

/// Only what differs is sent, since every enforcer keeps every order. Each price stands by itself,
/// so an update that is cut short is finished by giving it again.
async fn put_in_force(
    mut list: PriceList,
    scope: &Scope,
    reason: &str,
    out: Printer,
) -> Result<()> {
    let client = local::ensure_up(Home::from_env()?).await?;
    let (standing, listed) = (setting::standing(&client).await?, list.prices.len());
    let before = in_force(scope, &standing);
    list.prices.retain(|model, price| {
        let Some(old) = before.get(model) else { return true };
        *price = std::mem::take(price).filled_from(old);
        price != old
    });
    let added = list.prices.keys().filter(|it| before.get(it).is_none()).count();
    let changed = list.prices.len() - added;
    let own = standing.iter().filter(|it| it.scope == *scope);
    let last = own.filter_map(|it| Updates::number_of(&it.name)).max().unwrap_or(0);
    for (later, part) in (1..).zip(list.parts().map_err(|fault| anyhow!(fault))?) {
        let name = Updates::setting(last.saturating_add(later));
        setting::set(&client, scope, &name, part, reason).await?;
    }
    let result = json!({ "scope": scope, "date": list.date, "listed": listed, "added": added, "changed": changed });
    Ok(out.result(result, || {
        format!("{scope}: of {}, {added} new and {changed} changed.", print::count(listed, "price"))
    })?)
}

async fn remove(scope: &Scope, reason: &str, out: Printer) -> Result<()> {
    let client = Client::open(Home::from_env()?)?;
    let mut own = setting::standing(&client).await?;
    own.retain(|it| it.scope == *scope && Updates::number_of(&it.name).is_some());
    ensure!(!own.is_empty(), "the prices of {scope} have not been updated");
    for name in std::collections::BTreeSet::from_iter(own.iter().map(|it| &it.name)) {
        setting::set(&client, scope, name, Value::Null, reason).await?;
    }
    let result = json!({ "scope": scope, "reset": true });
    Ok(out.result(result, || format!("The updates to the prices of {scope} are removed."))?)
}

async fn list(scope: &Scope, out: Printer) -> Result<()> {
    let standing = async { setting::standing(&Client::open(Home::from_env()?)?).await };
    let standing = standing.await.unwrap_or_else(|_| {
        print::note(
            "Redoubt does not answer, so these are the built-in prices, without any update",
        );
        Vec::new()
    });
    let updates = in_force(scope, &standing);
    let rows = Vec::from_iter(updates.all().into_iter().map(|(model, (price, list))| {
        let mut row = json!(price);
        (row["model"], row["date"], row["source"]) =
            (json!(model), json!(list.date), json!(list.source));
        row
    }));
    Ok(out.list(&["model", "input", "output", "cache_read", "cache_write", "date"], &rows)?)
}
