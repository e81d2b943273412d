//! An agent's HTML is shown only from here: once, in an origin of its own, with no network.

use std::{collections::VecDeque, sync::Arc};

use axum::{
    extract::{Path, State},
    http::{StatusCode, header},
    response::{Html, IntoResponse, Response},
};
use parking_lot::Mutex;

use crate::Shared;

const MAX_WAITING: usize = 16;
const SEALED: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'none'; base-uri 'none'; frame-ancestors 'self'";
const PROBE: &str = include_str!("../assets/probe.html");

#[derive(Default)]
pub struct Frames(Mutex<VecDeque<(String, String)>>);

/// Gives where it can be fetched.
pub async fn keep(State(shared): State<Arc<Shared>>, html: String) -> String {
    let (id, mut waiting) = (redoubt_chassis::random_hex(16), shared.frames.0.lock());
    waiting.truncate(MAX_WAITING - 1);
    waiting.push_front((id.clone(), html));
    format!("/frame/{id}")
}

/// The probe is Redoubt's own page. It is let run, as no agent's is, to show what a script could reach.
pub async fn show(State(shared): State<Arc<Shared>>, Path(id): Path<String>) -> Response {
    let mut waiting = shared.frames.0.lock();
    let (policy, html) =
        match (&*id, waiting.iter().position(|it| it.0 == id).and_then(|it| waiting.remove(it))) {
            ("probe", _) => (
                format!("sandbox allow-scripts; script-src 'unsafe-inline'; {SEALED}"),
                PROBE.into(),
            ),
            ("control", _) => {
                (format!("script-src 'unsafe-inline'; connect-src 'self'; {SEALED}"), PROBE.into())
            }
            (_, Some((_, html))) => (format!("sandbox; {SEALED}"), html),
            _ => return StatusCode::NOT_FOUND.into_response(),
        };
    ([(header::CONTENT_SECURITY_POLICY, policy)], Html(html)).into_response()
}
