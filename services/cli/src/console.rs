//! `redoubt console`.

use std::process::Stdio;

use anyhow::Result;
use redoubt_chassis::home::Home;
use redoubt_console::Console;
use serde_json::json;

use crate::{client::Client, print::Printer};

pub async fn open(port: u16, in_browser: bool, out: Printer) -> Result<()> {
    let name = Client::open(Home::from_env()?)?.name();
    let console = Console::bind(port, std::env::current_exe()?).await?;
    let link = console.link();
    out.result(json!({ "url": link }), || format!("{name}\nThis link signs one browser in, within five minutes. Ctrl-C closes the console.\n  {link}"))?;
    // Through a file, since every user of this machine can read a command line.
    let leading = tempfile::Builder::new().prefix("redoubt-console-").suffix(".html").tempfile()?;
    if in_browser {
        std::fs::write(
            &leading,
            format!(r#"<!doctype html><meta http-equiv="refresh" content="0; url={link}">"#),
        )?;
        let _ = tokio::process::Command::new("xdg-open")
            .arg(leading.path())
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
    }
    tokio::select! { served = console.serve() => served, stopped = tokio::signal::ctrl_c() => Ok(stopped?) }
}
