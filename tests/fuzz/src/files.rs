//! Whole files.

use std::{fs, io::Write};

use redoubt_chassis::{
    journal::Journal,
    package::{Envelope, formats},
};
use redoubt_model::{
    digest,
    mcp_config::{self, Caller, Secrets},
    policy::guardrails::Guardrails,
    profile::{Profile, read_toml},
    record::Record,
    release::{Format, Manifest, Plan},
    secret,
    tripwire::Tripwire,
};
use redoubt_store::archive;
use serde_json::Value;
use tempfile::NamedTempFile;
use walkdir::WalkDir;

fn file(bytes: &[u8]) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    file
}

/// A door must read what was signed as its author's CLI did.
pub fn profile(bytes: &[u8]) {
    match Profile::from_toml("profile.toml", bytes).map(|it| it.to_json()) {
        Ok(Ok(json)) => assert_eq!(Profile::from_json(&json).unwrap().to_json().unwrap(), json),
        Ok(Err(_)) => {}
        Err(error) => assert!(!error.to_string().contains('\x1b')),
    }
}

pub fn policy(bytes: &[u8]) {
    if let Ok(value) = read_toml::<Value>("policy.toml", bytes) {
        let _ = (Guardrails::from_json(&value), Tripwire::read_all(&value["tripwire"]));
        let _ = serde_json::from_value::<Plan>(value).map(|it| it.check());
    }
    let _ = Manifest::read(bytes);
    let _ = Envelope::read(&String::from_utf8_lossy(bytes)).and_then(|it| it.manifest());
}

struct WithOneVariable;

impl Caller for WithOneVariable {
    fn variable(&self, name: &str) -> Option<String> {
        (name == "KEY").then(|| "k3y-of-the-caller".into())
    }

    fn installation(&self, _: &str, _: &str) -> anyhow::Result<Vec<String>> {
        Ok(Vec::new())
    }

    fn note(&self, _: &str) {}
}

/// The names in every list of servers, however deep.
fn servers(value: &Value) -> Vec<&String> {
    match value {
        Value::Array(items) => items.iter().flat_map(servers).collect(),
        Value::Object(fields) => {
            Vec::from_iter(fields.iter().flat_map(|(key, inner)| match (key.as_str(), inner) {
                ("mcpServers" | "servers", Value::Object(list)) => list.keys().collect(),
                _ => servers(inner),
            }))
        }
        _ => Vec::new(),
    }
}

/// The agent is shown no server but the gateway, and a credential's header holds only a secret's name.
pub fn mcp_config(bytes: &[u8]) {
    let Ok(config) = mcp_config::parse(bytes) else { return };
    for allowed in [vec![], vec!["git=origin.test:443".to_owned()]] {
        let (mut profile, mut secrets, config) =
            (Profile::default(), Secrets::new(), config.clone());
        let taken = mcp_config::take(
            "mcp.json",
            config,
            &allowed,
            "/bridge",
            &WithOneVariable,
            &mut profile,
            &mut secrets,
        );
        let (Ok(shown), Ok(json)) = (taken, profile.to_json()) else { continue };
        assert_eq!(servers(&shown), ["redoubt"]);
        let Ok(signed) = Profile::from_json(&json) else { continue };
        assert_eq!(signed.to_json().unwrap(), json);
        let headers = signed.tool_servers.values().flat_map(|it| &it.headers);
        for (_, value) in headers.filter(|it| secret::names_a_credential(it.0)) {
            assert!(secret::referenced(value).any(|name| secrets.contains_key(name)));
        }
    }
}

/// It makes only plain files and folders, none beside its own, and takes none that is damaged.
pub fn backup(bytes: &[u8]) {
    let around = tempfile::tempdir().unwrap();
    let folder = around.path().join("unpacked");
    fs::create_dir(&folder).unwrap();
    let unpacked = archive::unpack(bytes, &folder);
    for entry in WalkDir::new(around.path()).min_depth(1).into_iter().flatten() {
        assert!(entry.path().starts_with(&folder) && !entry.path_is_symlink());
    }
    for (name, expected) in unpacked.map(|it| it.digests).unwrap_or_default() {
        assert_eq!(digest(fs::read(folder.join(name)).unwrap()), expected);
    }
}

pub fn model_file(bytes: &[u8]) {
    let file = file(bytes);
    for format in [Format::Safetensors, Format::Gguf, Format::Onnx] {
        let _ = formats::check("model", Some(format), file.as_file());
    }
}

/// Whatever it held, it takes a new entry and gives that back.
pub fn journal(bytes: &[u8]) {
    let file = file(bytes);
    let Ok((mut journal, before)) = Journal::<Value>::open(file.path()) else { return };
    journal.write(&"new".into()).unwrap();
    let after = Journal::<Value>::read(file.path()).unwrap().0;
    assert_eq!(after.entries, [before.entries, vec!["new".into()]].concat());
    let _ = Journal::<Record>::read(file.path());
}
