//! Puts secrets into a request's headers, in place of their placeholders.

use std::{collections::BTreeMap, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderMap, HeaderValue, header};
use redoubt_chassis::replicas::is_silence;
use redoubt_gate::Caller;
use redoubt_model::{
    identity::Service,
    policy::{Advice, Denial, egress::Injection, rule},
    secret::{FROM_CALLER, UNRECORDED},
};
use redoubt_proto::{RevealRequest, Revealed, secrets_client::SecretsClient};

use crate::{
    destination::{Destination, Way},
    proxy::Site,
    scrub::Scrubber,
};

const CALL_LIMIT: Duration = Duration::from_secs(8);

/// Asked for each request, so that a secret which is changed or removed is so at once.
async fn reveal(caller: &Caller, name: &str, to: &Destination) -> Result<Revealed, Denial> {
    let request = RevealRequest {
        token: caller.jwt(),
        name: name.into(),
        host: to.host.to_string(),
        port: to.port.into(),
        profile: caller.profile_json.to_string(),
    };
    let ask = |channel, request| async { SecretsClient::new(channel).reveal(request).await };
    caller.node.replicas(Service::Release).send(CALL_LIMIT, &request, ask).await.map_err(|status| {
        let advice = if is_silence(&status) { Advice::Wait } else { Advice::Ask };
        Denial::new(
            rule::SECRET,
            advice,
            format!("the secret {name} cannot be used: {}", status.message()),
        )
    })
}

/// The header with `value` for `placeholder`, plainly or inside Basic credentials.
fn swapped(header: &HeaderValue, placeholder: &str, value: &str) -> Option<String> {
    let text = header.to_str().ok()?;
    if text.contains(placeholder) {
        return Some(text.replace(placeholder, value));
    }
    let (scheme, encoded) = text.split_once(' ').filter(|it| it.0.eq_ignore_ascii_case("basic"))?;
    let pair = String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()?;
    pair.contains(placeholder)
        .then(|| format!("{scheme} {}", BASE64_STANDARD.encode(pair.replace(placeholder, value))))
}

fn sensitive(text: &str) -> Result<HeaderValue, Denial> {
    let unfit = |_| Denial::new(rule::SECRET, Advice::Ask, "a secret does not fit in a header");
    let mut value = HeaderValue::from_str(text).map_err(unfit)?;
    value.set_sensitive(true);
    Ok(value)
}

/// A reply that is compressed, or cut into ranges, could carry a secret past the scrubber.
pub fn ask_for_plain_reply(headers: &mut HeaderMap) {
    headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    for name in ["range", "if-range", "sec-websocket-extensions", "grpc-accept-encoding"] {
        headers.remove(name);
    }
}

/// Gives what to scrub from the reply, and the names of the secrets that are sent.
pub async fn secrets(
    caller: &Caller,
    Site { destination: to, secure }: &Site,
    way: &Way,
    injections: &[Injection],
    headers: &mut HeaderMap,
) -> Result<(Scrubber, Vec<String>), Denial> {
    let (mut values, mut sent, mut scrubber) = (BTreeMap::new(), Vec::new(), Scrubber::default());
    for Injection { secret, placeholder, applies } in injections {
        if !values.contains_key(secret) {
            let revealed = reveal(caller, secret, to).await?;
            if !secret.starts_with(UNRECORDED) {
                scrubber.add(&revealed.value);
            }
            values.insert(secret, revealed);
        }
        let Some(Revealed { value, cleartext, own }) = values.get(secret).filter(|_| *applies)
        else {
            continue;
        };
        let mut is_sent = placeholder.is_none();
        match placeholder {
            None => {
                drop(headers.insert(header::AUTHORIZATION, sensitive(&format!("Bearer {value}"))?))
            }
            Some(placeholder) => {
                for header in headers.values_mut() {
                    let Some(text) = swapped(header, placeholder, value) else { continue };
                    if !text.contains(value) {
                        scrubber.add_exactly(text.rsplit(' ').next().unwrap_or(&text).as_bytes());
                    }
                    (*header, is_sent) = (sensitive(&text)?, true);
                }
            }
        }
        // A profile can send any name to this machine, where no certificate shows who listens.
        let is_private =
            *secure || way.stays_on_this_machine() && (*own || to.host.names_this_machine());
        if is_sent && !is_private && !cleartext {
            let reason = match secret.strip_prefix(FROM_CALLER) {
                Some(variable) => format!(
                    "{variable} leaves this machine only over TLS; use https://, or let the program hold the key with --env {variable}"
                ),
                None => format!(
                    "the secret {secret} leaves this machine only over TLS, unless it is set with --cleartext; use https://"
                ),
            };
            return Err(Denial::new(rule::SECRET, Advice::GiveUp, reason));
        }
        sent.extend(is_sent.then(|| secret.clone()));
    }
    sent.dedup();
    ask_for_plain_reply(headers);
    Ok((scrubber, sent))
}
