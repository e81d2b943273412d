//! `redoubt console`.

use std::{fs::File, path::PathBuf, process::Stdio};

use anyhow::Result;
use redoubt_chassis::{files, home::Home};
use redoubt_console::Console;
use serde_json::json;

use crate::{client::Client, print::Printer};

/// A console holds a lock on this file while it has the port.
fn port_file(home: &Home, port: u16) -> PathBuf {
    home.run().join(format!("console-{port}.lock"))
}

pub fn listens_on(home: &Home, port: u16) -> bool {
    File::open(port_file(home, port)).is_ok_and(|file| file.try_lock_shared().is_err())
}

fn announce(home: &Home, port: u16) -> Result<File> {
    files::make_private_dir(&home.run())?;
    let file = File::create(port_file(home, port))?;
    file.lock()?;
    Ok(file)
}

pub async fn open(port: u16, in_browser: bool, out: Printer) -> Result<()> {
    let client = Client::open(Home::from_env()?)?;
    let console = Console::bind(port, std::env::current_exe()?).await?;
    // An auditor's home may be read-only.
    let _announced = announce(&client.home, console.port()?).ok();
    let (name, link) = (client.name(), console.link());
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
