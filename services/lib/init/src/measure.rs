//! The sandbox as the kernel shows it from inside, once it is confined and before the workload starts.

use std::{collections::BTreeMap, fs};

use serde_json::{Value, json};

/// The record has room for about so many.
const MAX_MOUNTS: usize = 200;

/// The kernel writes a space, a tab, a newline and a backslash in octal.
fn unescaped(path: &str) -> String {
    path.replace("\\040", " ").replace("\\011", "\t").replace("\\012", "\n").replace("\\134", "\\")
}

fn mount(line: &str) -> Option<(String, Value)> {
    let (fields, kind) =
        (Vec::from_iter(line.split(' ')), line.split(" - ").nth(1)?.split(' ').next()?);
    let (path, has) = (unescaped(fields.get(4)?), |option| {
        fields.get(5).is_some_and(|it| it.split(',').any(|own| own == option))
    });
    Some((
        path.clone(),
        json!({ "path": path, "type": kind, "writable": has("rw"), "executable": !has("noexec") }),
    ))
}

pub fn measure() -> Value {
    let read = |path| {
        fs::read(path).map(|it| String::from_utf8_lossy(&it).into_owned()).unwrap_or_default()
    };
    let (status, devices) = (read("/proc/self/status"), read("/proc/self/net/dev"));
    let field =
        |name: &str| status.lines().find_map(|it| it.strip_prefix(name)?.split_whitespace().next());
    // Of two at one path, the later is the one that is seen.
    let mounts = BTreeMap::from_iter(read("/proc/self/mountinfo").lines().filter_map(mount));
    json!({
    "kernel": rustix::system::uname().release().to_string_lossy(), "uid": rustix::process::getuid().as_raw(), "capabilities": field("CapEff:"),
    "seccomp": field("Seccomp:") == Some("2"), "no_new_privileges": field("NoNewPrivs:") == Some("1"),
    "interfaces": Vec::from_iter(devices.lines().filter_map(|it| Some(it.split_once(':')?.0.trim()))),
    "mounts": (1..=MAX_MOUNTS).contains(&mounts.len()).then(|| Vec::from_iter(mounts.values())),
    })
}
