use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

const FILES: [&str; 11] = [
    "desk",
    "doors",
    "freeze",
    "interlock",
    "ledger",
    "monitor",
    "quota",
    "release",
    "releases",
    "runner",
    "tools",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=redoubt");
    let descriptors = protox::compile(FILES.map(|file| format!("redoubt/v1/{file}.proto")), ["."])?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("descriptors.bin"), descriptors.encode_to_vec())?;
    tonic_prost_build::configure().bytes(".").compile_fds(descriptors)?;
    Ok(())
}
