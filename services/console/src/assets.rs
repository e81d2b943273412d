//! The page's own files, which are in the binary.

use axum::{
    http::{StatusCode, Uri, header},
    response::IntoResponse,
};

macro_rules! assets {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../assets/", $name)))),*] };
}

const ASSETS: &[(&str, &str)] = assets![
    "index.html",
    "style.css",
    "icon.svg",
    "app.js",
    "api.js",
    "dom.js",
    "files.js",
    "preview.js",
    "records.js",
    "views/overview.js",
    "views/crossings.js",
    "views/run.js",
    "views/queues.js",
    "views/rollouts.js",
    "views/ledger.js",
    "views/layers.js",
    "views/simulator.js",
    "views/disc.js",
    "views/strip.js"
];

pub async fn find(uri: Uri) -> Result<impl IntoResponse, StatusCode> {
    let name = Some(uri.path().trim_start_matches('/'))
        .filter(|it| !it.is_empty())
        .unwrap_or("index.html");
    let kind = match name.rsplit('.').next() {
        Some("css") => "text/css",
        Some("js") => "text/javascript",
        Some("svg") => "image/svg+xml",
        _ => "text/html",
    };
    let (_, text) = ASSETS.iter().find(|it| it.0 == name).ok_or(StatusCode::NOT_FOUND)?;
    Ok(([(header::CONTENT_TYPE, format!("{kind}; charset=utf-8"))], *text))
}
