//! The responses that the door makes itself.

use std::io;

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};
use http_body_util::{BodyExt, Full, combinators::BoxBody};
use redoubt_model::policy::{Advice, Denial, rule};

use crate::destination::Destination;

pub type Body = BoxBody<Bytes, io::Error>;

pub fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed()
}

fn text(status: StatusCode, text: String) -> Response<Body> {
    let mut response = Response::new(whole(text));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    response
}

/// In the one shape that both makers' SDKs read as an error.
fn model_error(status: StatusCode, rule: &str, message: String) -> Response<Body> {
    let error = serde_json::json!({ "type": "error", "error": { "type": format!("redoubt_{rule}"), "code": rule, "message": message } });
    let mut response = text(status, format!("{error}\n"));
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

/// For a shadow's write, so that it goes on as it would have.
pub fn as_if_done() -> Response<Body> {
    let mut response = Response::new(whole("{}"));
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    headers.insert("redoubt-rule", HeaderValue::from_static(rule::SHADOW));
    response
}

/// Why a crossing did not happen.
pub enum Unmade {
    Denied(Denial),
    /// It was allowed, and the destination did not answer.
    Unanswered(Destination, String),
}

impl From<Unmade> for Response<Body> {
    fn from(unmade: Unmade) -> Self {
        let denial = match unmade {
            Unmade::Denied(denial) => denial,
            Unmade::Unanswered(destination, cause) => {
                return text(
                    StatusCode::BAD_GATEWAY,
                    format!("Redoubt got no answer from {destination}: {cause}\n"),
                );
            }
        };
        let is_passing = matches!(denial.advice, Advice::Wait | Advice::Repeat);
        let status = match denial.rule {
            rule::MALFORMED => StatusCode::BAD_REQUEST,
            rule::UNRESOLVED => StatusCode::BAD_GATEWAY,
            rule::BUDGET => StatusCode::PAYMENT_REQUIRED,
            rule::RATE => StatusCode::TOO_MANY_REQUESTS,
            _ if is_passing => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::FORBIDDEN,
        };
        let message = format!("Redoubt refused this: {denial}");
        let mut response = match denial.rule {
            rule::BUDGET | rule::RATE | rule::UNPRICED => model_error(status, denial.rule, message),
            _ => text(status, message + "\n"),
        };
        let headers = response.headers_mut();
        // Model SDKs read this one, and would otherwise repeat a final denial.
        headers.insert(
            "x-should-retry",
            HeaderValue::from_static(if is_passing { "true" } else { "false" }),
        );
        headers.insert("redoubt-rule", HeaderValue::from_static(denial.rule));
        if let Some(Ok(id)) = denial.pending_approval().map(HeaderValue::from_str) {
            headers.insert("redoubt-approval", id);
        }
        if let Some(seconds) = denial.retry_after.or((denial.advice == Advice::Repeat).then_some(1))
        {
            headers.insert(header::RETRY_AFTER, seconds.into());
        }
        response
    }
}
