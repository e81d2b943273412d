//! Our own parsers, each with what must hold of it for any input. `inputs/NAME` has a target's
//! seeds, and every input that has ever broken it.

mod evidence;
mod files;
mod text;
mod wire;

pub type Target = fn(&[u8]);

const TARGETS: [(&str, Target); 18] = [
    ("words", text::words),
    ("condition", text::condition),
    ("json", text::json),
    ("profile", files::profile),
    ("policy", files::policy),
    ("mcp_config", files::mcp_config),
    ("backup", files::backup),
    ("model_file", files::model_file),
    ("journal", files::journal),
    ("bundle", evidence::bundle),
    ("excerpt", evidence::excerpt),
    ("witness", evidence::witness),
    ("cosignature", evidence::cosignature),
    ("framing", wire::framing),
    ("opening", wire::opening),
    ("scrub", wire::scrub),
    ("model_call", wire::model_call),
    ("model_reply", wire::model_reply),
];

pub fn target(name: &str) -> Target {
    TARGETS.iter().find(|it| it.0 == name).expect("there is no such target").1
}

#[test]
fn every_seed_and_every_finding_passes() {
    for (name, target) in TARGETS {
        let folder = format!("{}/inputs/{name}", env!("CARGO_MANIFEST_DIR"));
        for input in std::fs::read_dir(folder).unwrap() {
            let path = input.unwrap().path();
            println!("{}", path.display());
            target(&std::fs::read(path).unwrap());
        }
    }
}
