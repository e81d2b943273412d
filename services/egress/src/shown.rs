//! A request as its approver sees it, which is also all that the approval is bound to.

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{Request, header};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use redoubt_model::{
    policy::{Advice, Denial, rule},
    secret,
    url::Url,
};
use serde_json::{Map, Value, json};

use crate::{
    answers::{Body, whole},
    destination::malformed,
    proxy::Site,
};

const MAX_BODY_BYTES: usize = 1 << 20;
/// Clients change these from one try to the next. They are dropped, since nobody approved them.
const VOLATILE: [&str; 10] = [
    "traceparent",
    "tracestate",
    "baggage",
    "sentry-trace",
    "x-request-id",
    "x-client-request-id",
    "x-stainless-retry-count",
    "x-stainless-read-timeout",
    "amz-sdk-invocation-id",
    "amz-sdk-request",
];
/// The protocol needs a new one each time, so an approval cannot be bound to it.
const NONCE: &str = "sec-websocket-key";
const NONCE_BYTES: usize = 24;
/// The door writes these itself, once it has the whole body.
const FRAMING: [&str; 2] = ["host", "content-length"];

/// Reads the whole body, and leaves it in the request.
pub async fn request(site: &Site, request: &mut Request<Body>) -> Result<Value, Denial> {
    let body = Limited::new(std::mem::take(request.body_mut()), MAX_BODY_BYTES).collect().await;
    let body = body.map_err(|error| match error.is::<LengthLimitError>() {
        true => {
            let reason = "this needs an approval, and its body is over the 1 MiB that an approver can be shown";
            Denial::new(rule::APPROVAL, Advice::Ask, reason)
        }
        false => malformed("the request's body did not arrive"),
    })?;
    let body = body.to_bytes();
    *request.body_mut() = whole(body.clone());
    VOLATILE.iter().for_each(|name| drop(request.headers_mut().remove(*name)));
    let upgrades = request.headers().contains_key(header::UPGRADE);
    let nonces = Vec::from_iter(request.headers().get_all(NONCE));
    let is_nonce = upgrades && matches!(nonces[..], [only] if only.len() == NONCE_BYTES);
    if request.headers_mut().remove(header::TRANSFER_ENCODING).is_some()
        || request.headers().contains_key(header::CONTENT_LENGTH)
    {
        request.headers_mut().insert(header::CONTENT_LENGTH, body.len().into());
    }

    let mut headers = Map::new();
    for name in request
        .headers()
        .keys()
        .filter(|it| !(FRAMING.contains(&it.as_str()) || is_nonce && *it == NONCE))
    {
        let values = request
            .headers()
            .get_all(name)
            .iter()
            .map(|it| it.as_bytes().escape_ascii().to_string());
        let mut text = values.collect::<Vec<_>>().join("\n");
        // A credential of the agent's own must not reach the record.
        if name == "cookie" || secret::names_a_credential(name.as_str()) {
            text = format!("({} bytes with SHA-256 {})", text.len(), redoubt_model::digest(&text));
        }
        headers.insert(name.to_string(), text.into());
    }
    let (host, port) = (site.destination.host.clone(), site.destination.port);
    let target = request.uri().path_and_query().map(ToString::to_string).unwrap_or_default();
    let url = Url { secure: site.secure, host, port, target };
    let mut shown = json!({ "method": request.method().as_str(), "url": url, "path": request.uri().path(), "headers": headers });
    match str::from_utf8(&body) {
        Ok(text) => shown["body"] = text.into(),
        Err(_) => shown["body_base64"] = BASE64_STANDARD.encode(&body).into(),
    }
    Ok(shown)
}
