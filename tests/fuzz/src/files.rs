//! Whole files.

use std::io::Write;

use redoubt_chassis::{
    journal::Journal,
    package::{Envelope, formats},
};
use redoubt_model::{
    policy::guardrails::Guardrails,
    profile::{Profile, read_toml},
    record::Record,
    release::{Format, Manifest, Plan},
    tripwire::Tripwire,
};
use serde_json::Value;
use tempfile::NamedTempFile;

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
