//! A sandbox's environment: empty, but for what is listed here.

use std::collections::{BTreeMap, HashMap};

use redoubt_chassis::web::BUNDLE_VARIABLES;
use redoubt_init::protocol::{EGRESS_PORT, GATEWAY_PORT};
use redoubt_model::profile::EgressGrant;

use crate::view::{BUNDLE, MCP_CONFIG, View};

const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// Whether a variable of the caller's is passed without being asked for.
pub fn is_ambient(name: &str) -> bool {
    ["PATH", "TERM", "COLORTERM", "NO_COLOR", "LANG", "LANGUAGE", "TZ"].contains(&name)
        || name.starts_with("LC_")
}

/// `passed` names the caller's variables that the profile lets in.
pub fn environment(
    run: &str,
    view: &View,
    caller: &HashMap<String, String>,
    passed: &[String],
    (own, egress): (&BTreeMap<String, String>, &[EgressGrant]),
    gateway: bool,
) -> BTreeMap<String, String> {
    let mut env = BTreeMap::new();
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
    for (name, value) in caller.iter().filter(|(name, _)| is_ambient(name)).chain(own) {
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
