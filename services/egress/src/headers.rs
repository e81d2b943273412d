//! A request's head, as the origin is to get it.

use std::io;

use http::{HeaderMap, HeaderValue, Request, Version, header};
use hyper::body::Body as _;
use redoubt_gate::relay;
use redoubt_model::url::Url;

use crate::{answers::Body, destination::Way, forward::Exchange, proxy::Site};

/// Headers about one connection, which a proxy does not pass on.
const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "upgrade",
    "http2-settings",
];

impl Exchange {
    /// Only the destination that was judged counts. A `Host` header that differs is replaced.
    pub fn for_the_origin(
        &self,
        mut request: Request<Body>,
        is_h2: bool,
    ) -> io::Result<Request<Body>> {
        let (Site { destination, secure }, query) = (&self.site, request.uri().query());
        let target = format!(
            "{}{}",
            request.uri().path(),
            query.map(|it| format!("?{it}")).unwrap_or_default()
        );
        let url =
            Url { secure: *secure, host: destination.host.clone(), port: destination.port, target };
        let proxy = match &self.way {
            Way::Through(proxy) if !self.is_end_to_end() => Some(proxy),
            _ => None,
        };
        let (was_h2, has_body) =
            (request.version() == Version::HTTP_2, !request.body().is_end_stream());
        let headers = request.headers_mut();
        headers.remove(header::HOST);
        if !is_h2 {
            headers.insert(header::HOST, url.authority().parse().map_err(io::Error::other)?);
            headers.remove(header::TE);
        }
        if was_h2 && !is_h2 {
            let cookies =
                Vec::from_iter(headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes))
                    .join(&b"; "[..]);
            if !cookies.is_empty() {
                headers.insert(header::COOKIE, cookies.try_into().map_err(io::Error::other)?);
            }
            if has_body && !headers.contains_key(header::CONTENT_LENGTH) {
                headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
            }
        }
        if let Some(credentials) = proxy.and_then(|it| it.authorization.as_ref()) {
            headers.insert(
                header::PROXY_AUTHORIZATION,
                credentials.parse().map_err(io::Error::other)?,
            );
        }
        let uri = if is_h2 || proxy.is_some() { url.to_string() } else { url.target };
        *request.uri_mut() = uri.parse().map_err(io::Error::other)?;
        *request.version_mut() = if is_h2 { Version::HTTP_2 } else { Version::HTTP_11 };
        Ok(request)
    }
}

/// `Transfer-Encoding` stays: hyper frames the body by it, and would drop a GET's body without it.
/// So does `TE: trailers`, which gRPC needs.
pub fn strip(headers: &mut HeaderMap, is_websocket: bool) {
    let takes_trailers = headers.get(header::TE).is_some_and(|it| it == "trailers");
    relay::strip(headers, &HOP_BY_HOP);
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    let kept = [
        (header::TE, "trailers", takes_trailers),
        (header::CONNECTION, "Upgrade", is_websocket),
        (header::UPGRADE, "websocket", is_websocket),
    ];
    for (name, value, _) in kept.into_iter().filter(|it| it.2) {
        headers.insert(name, HeaderValue::from_static(value));
    }
}
