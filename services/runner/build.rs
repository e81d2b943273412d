//! Builds the sandbox's init as a static program, to be embedded. It takes a cargo of its own,
//! since `+crt-static` for the whole build would break procedural macros.

use std::{env, error::Error, fs, path::PathBuf, process::Command};

fn main() -> Result<(), Box<dyn Error>> {
    for source in ["credentials", "init", "workspace"] {
        println!("cargo::rerun-if-changed=../lib/{source}");
    }
    println!("cargo::rerun-if-changed=../../Cargo.lock");
    let (out, target) = (PathBuf::from(env::var("OUT_DIR")?), env::var("TARGET")?);
    // `out` is `<profile>/build/<package>/out`. Beside the profiles' folders, debug, release and clippy
    // builds share one init.
    let shared = out.ancestors().nth(4);
    let target_dir = shared.unwrap_or(&out).join("sandbox-init");
    let status = Command::new(env::var("CARGO")?)
        .args([
            "build",
            "--package",
            "redoubt-init",
            "--bin",
            "redoubt-init",
            "--profile",
            "init",
            "--target",
            &target,
        ])
        .arg("--target-dir")
        .arg(&target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env_remove("CARGO_BUILD_BUILD_DIR")
        .status()?;
    if !status.success() {
        return Err("the sandbox's init did not build; it needs the static C library \
                    (libc6-dev, or glibc-static)"
            .into());
    }
    fs::copy(target_dir.join(target).join("init/redoubt-init"), out.join("init"))?;
    Ok(())
}
