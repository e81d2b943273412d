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

fn is_passing(denial: &Denial) -> bool {
    matches!(denial.advice, Advice::Wait | Advice::Repeat)
}

fn status_of(denial: &Denial) -> StatusCode {
    match denial.rule {
        rule::MALFORMED => StatusCode::BAD_REQUEST,
        rule::UNRESOLVED => StatusCode::BAD_GATEWAY,
        rule::BUDGET => StatusCode::PAYMENT_REQUIRED,
        rule::RATE => StatusCode::TOO_MANY_REQUESTS,
        _ if is_passing(denial) => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::FORBIDDEN,
    }
}

fn words(denial: &Denial) -> String {
    format!("Redoubt refused this: {denial}")
}

/// In the one shape that the makers' SDKs all read as an error.
fn error_json(denial: &Denial) -> serde_json::Value {
    let (rule, message) = (denial.rule, words(denial));
    serde_json::json!({ "type": "error", "error": { "type": format!("redoubt_{rule}"), "code": rule, "message": message } })
}

/// For a message on a WebSocket to a model. `lane` is the message's `stream_id`, or empty.
pub fn error_event(denial: &Denial, lane: &str) -> String {
    let mut event = error_json(denial);
    event["status"] = status_of(denial).as_u16().into();
    if !lane.is_empty() {
        event["stream_id"] = lane.into();
    }
    event.to_string()
}

fn model_error(denial: &Denial) -> Response<Body> {
    let (status, error) = (status_of(denial), error_json(denial));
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
        let mut response = match denial.rule {
            rule::BUDGET | rule::RATE | rule::UNPRICED => model_error(&denial),
            _ => text(status_of(&denial), words(&denial) + "\n"),
        };
        let headers = response.headers_mut();
        // Model SDKs read this one, and would otherwise repeat a final denial.
        headers.insert(
            "x-should-retry",
            HeaderValue::from_static(if is_passing(&denial) { "true" } else { "false" }),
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
