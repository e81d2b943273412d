//! Keys of the profile format whose feature is not built. Ignoring one would leave a run with
//! less protection than its author asked for, so each refuses the profile by name.

/// The table, the key and the feature.
const KEYS: &[(&str, &str, &str)] = &[
    ("egress", "meter", "metering"),
    ("limits", "cpus", "this limit"),
    ("limits", "cpu_time", "this limit"),
    ("limits", "disk", "this limit"),
    ("limits", "gpu_time", "this limit"),
    ("limits", "vram", "this limit"),
    ("limits", "tool_calls", "this limit"),
    ("limits", "requests", "this limit"),
    ("limits", "egress_bytes", "this limit"),
    ("limits", "tokens", "this limit"),
    ("limits", "spend", "this limit"),
];

pub(super) fn message(feature: &str, fix: &str) -> String {
    format!(
        "{feature} is not built yet, and Redoubt will not run with less than a profile asks for; {fix}"
    )
}

/// The refusal for the unknown key at `path`, if it is one of these.
pub(super) fn explain(path: &[String]) -> Option<String> {
    let (key, parents) = path.split_last()?;
    let known =
        |(table, name, _): &&(&str, &str, &str)| name == key && parents.iter().any(|p| p == table);
    KEYS.iter()
        .find(known)
        .map(|(_, _, feature)| message(feature, "remove the key to run without it"))
}
