//! The grants that a preset makes of the launcher's variables.

#![cfg(test)]

use redoubt_model::{
    policy::egress::{Seen, judge},
    preset::Preset,
    profile::Profile,
};

fn with_base_url(url: &str) -> Result<Profile, String> {
    let preset =
        Preset::parse("claude", "", include_bytes!("../../../../policy/agents/claude.toml"))?;
    let variables = |name: &str| match name {
        "ANTHROPIC_BASE_URL" => Some(url.to_owned()),
        "ANTHROPIC_API_KEY" => Some("a-key-of-some-length".into()),
        _ => None,
    };
    let mut profile = Profile::default();
    preset.add_to(&mut profile, &variables)?;
    Profile::from_json(&profile.to_json()?)
}

#[test]
fn a_base_url_is_granted_in_place_of_the_makers_on_its_port_and_paths_alone() {
    let profile = with_base_url("https://gateway.test:8443/anthropic/").unwrap();
    let passes = |host: &str, port, path| {
        judge(&profile, "", &host.parse().unwrap(), port, Some(&Seen::new("POST", path))).is_ok()
    };
    assert!(passes("gateway.test", 8443, "/anthropic/v1/messages"));
    assert!(!passes("gateway.test", 443, "/anthropic/v1/messages"));
    assert!(!passes("gateway.test", 8443, "/v1/messages"));
    assert!(!passes("gateway.test", 8443, "/anthropic/api/hello"));
    assert!(!passes("api.anthropic.com", 443, "/v1/messages"));
}

#[test]
fn a_link_local_address_is_never_granted_by_number_or_by_name() {
    for url in ["http://169.254.169.254", "http://[fe80::1]:8080", "http://[::ffff:169.254.0.1]"] {
        assert!(with_base_url(url).unwrap_err().contains("link-local"), "{url}");
    }
    let (profile, host) =
        (with_base_url("https://gateway.test").unwrap(), "gateway.test".parse().unwrap());
    let route =
        judge(&profile, "", &host, 443, Some(&Seen::new("POST", "/v1/messages"))).unwrap().route;
    assert!(route.check_resolved(&host, &["10.0.0.5".parse().unwrap()]).is_ok());
    assert!(route.check_resolved(&host, &["169.254.169.254".parse().unwrap()]).is_err());
}

#[test]
fn a_loopback_port_that_the_sandbox_cannot_listen_on_goes_through_the_proxy() {
    for (url, unproxied) in
        [("http://localhost", "127.0.0.1,::1"), ("http://[::1]:8080", "localhost,127.0.0.1")]
    {
        let profile = with_base_url(url).unwrap();
        assert_eq!((&*profile.env["NO_PROXY"], profile.egress[0].forward), (unproxied, None));
    }
}

#[test]
fn a_base_url_that_cannot_be_used_is_named() {
    for url in ["localhost:8080", "https://me:password@gateway.test", "ftp://gateway.test"] {
        assert!(with_base_url(url).unwrap_err().starts_with("ANTHROPIC_BASE_URL: "), "{url}");
    }
}
