//! A sandbox's environment: empty, but for what is listed here.

use std::collections::BTreeMap;

use redoubt_chassis::web::BUNDLE_VARIABLES;
use redoubt_init::protocol::{EGRESS_PORT, GATEWAY_PORT};
use redoubt_model::profile::EgressGrant;

use redoubt_proto::Launch;

use crate::view::{BUNDLE, MCP_CONFIG, TOOL_VARIABLES, View, account_name};

const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// The caller's programs, terminal, locale and name in commits.
const AMBIENT: [&str; 17] = [
    "PATH",
    "SHELL",
    "TERM",
    "TERM_PROGRAM",
    "TERM_PROGRAM_VERSION",
    "COLORTERM",
    "COLORFGBG",
    "NO_COLOR",
    "FORCE_COLOR",
    "LANG",
    "LANGUAGE",
    "TZ",
    "EMAIL",
    "GIT_AUTHOR_NAME",
    "GIT_AUTHOR_EMAIL",
    "GIT_COMMITTER_NAME",
    "GIT_COMMITTER_EMAIL",
];

/// Whether a variable of the caller's is passed without being asked for.
pub fn is_ambient(name: &str) -> bool {
    AMBIENT.contains(&name) || name.starts_with("LC_")
}

/// `passed` names the caller's variables that the profile lets in.
pub fn environment(
    run: &str,
    view: &View,
    launch: &Launch,
    passed: &[String],
    (own, egress): (&BTreeMap<String, String>, &[EgressGrant]),
    gateway: bool,
) -> BTreeMap<String, String> {
    let (mut env, caller) = (BTreeMap::new(), &launch.env);
    let mut set = |name: &str, value: &str| env.insert(name.to_owned(), value.to_owned());
    set("PATH", SYSTEM_PATH);
    // The sandbox's own loopback is reached directly.
    for name in ["NO_PROXY", "no_proxy"] {
        set(name, "localhost,127.0.0.1,::1");
    }
    set("NODE_USE_ENV_PROXY", "1");
    for name in BUNDLE_VARIABLES.iter().filter(|_| view.is_given(BUNDLE)) {
        set(name, BUNDLE);
    }
    for (name, placeholder) in
        egress.iter().filter_map(|it| it.secret_env.as_ref().zip(it.placeholder()))
    {
        set(name, &placeholder);
    }
    if gateway && view.is_given(MCP_CONFIG) {
        set("REDOUBT_MCP_CONFIG", MCP_CONFIG);
    }
    // A toolchain's variable would do harm if it led to a folder that the sandbox lacks.
    let is_usable = |name: &str, value: &str| {
        TOOL_VARIABLES.contains(&name)
            && (!value.starts_with('/') || view.shows_part_of(value.as_ref()))
    };
    for (name, value) in
        caller.iter().filter(|(name, value)| is_ambient(name) || is_usable(name, value))
    {
        set(name, value);
    }
    set("SHELL", view.shell(caller.get("SHELL").map(String::as_str)));
    for name in ["USER", "LOGNAME"] {
        set(name, account_name(&launch.user_name));
    }
    for (name, value) in own {
        set(name, value);
    }
    for (name, value) in caller.iter().filter(|(name, _)| passed.contains(name)) {
        set(name, value);
    }
    for name in ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"] {
        set(name, &format!("http://127.0.0.1:{EGRESS_PORT}"));
    }
    if gateway {
        set("REDOUBT_MCP_URL", &format!("http://127.0.0.1:{GATEWAY_PORT}/mcp"));
    }
    view.job_variables().for_each(|(name, path)| drop(set(name, path)));
    set("REDOUBT_RUN", run);
    set("HOME", &view.home.to_string_lossy());
    env
}
