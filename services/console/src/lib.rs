//! Shows a deployment in one person's browser. It runs on their own machine and holds no key: each answer
//! is that of a `redoubt` command, given with their own.

mod assets;
mod commands;
mod frames;

use std::{
    net::Ipv4Addr,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use axum::{
    Router,
    extract::{Request, State},
    http::{HeaderValue, StatusCode, header},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use parking_lot::Mutex;
use redoubt_chassis::random_hex;
use redoubt_model::digest;
use tokio::{net::TcpListener, sync::Semaphore};

const LINK_LIFE: Duration = Duration::from_secs(300);
const COMMANDS_AT_ONCE: usize = 6;
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; frame-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

struct Shared {
    program: PathBuf,
    /// Until it is used.
    link: Mutex<Option<(String, Instant)>>,
    /// The page sends it in a header. Unlike a cookie, no other site and no other port can have it sent.
    session: String,
    turns: Semaphore,
    frames: frames::Frames,
}

pub struct Console {
    listener: TcpListener,
    link: String,
    shared: Arc<Shared>,
}

async fn sign_in(State(shared): State<Arc<Shared>>, shown: String) -> Result<String, StatusCode> {
    let link = shared
        .link
        .lock()
        .take_if(|(own, made)| digest(&*own) == digest(&shown) && made.elapsed() < LINK_LIFE);
    link.map(|_| shared.session.clone()).ok_or(StatusCode::UNAUTHORIZED)
}

async fn require_session(
    State(shared): State<Arc<Shared>>,
    request: Request,
    next: Next,
) -> Response {
    let shown = request.headers().get("redoubt-session").map(|it| digest(it.as_bytes()));
    if shown == Some(digest(&shared.session)) {
        next.run(request).await
    } else {
        StatusCode::UNAUTHORIZED.into_response()
    }
}

async fn harden(mut response: Response) -> Response {
    let all = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_DNS_PREFETCH_CONTROL, "off"),
    ];
    for (name, value) in all {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}

impl Console {
    /// `program` is `redoubt`.
    pub async fn bind(port: u16, program: PathBuf) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))
            .await
            .with_context(|| format!("cannot listen on port {port}; choose another with --port"))?;
        let secret = random_hex(24);
        let link = format!("http://{}/#sign-in={secret}", listener.local_addr()?);
        let shared = Shared {
            program,
            link: Mutex::new(Some((secret, Instant::now()))),
            session: random_hex(24),
            turns: Semaphore::new(COMMANDS_AT_ONCE),
            frames: Default::default(),
        };
        Ok(Self { listener, link, shared: Arc::new(shared) })
    }

    pub fn port(&self) -> Result<u16> {
        Ok(self.listener.local_addr()?.port())
    }

    pub fn link(&self) -> String {
        self.link.clone()
    }

    pub async fn serve(self) -> Result<()> {
        let api = Router::new()
            .route("/api/preview", post(frames::keep))
            .route("/api/{name}", post(commands::answer))
            .route_layer(middleware::from_fn_with_state(self.shared.clone(), require_session));
        let open = Router::new()
            .route("/sign-in", post(sign_in))
            .route("/frame/{id}", get(frames::show))
            .fallback(get(assets::find));
        Ok(axum::serve(
            self.listener,
            api.merge(open).layer(middleware::map_response(harden)).with_state(self.shared),
        )
        .await?)
    }
}
