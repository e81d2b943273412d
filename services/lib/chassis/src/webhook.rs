//! Sends one request to the outside: a message as Standard Webhooks has it, or any other.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use aws_lc_rs::hmac;
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use redoubt_model::{
    address::{Reach, classify},
    host::Host,
    url::Url,
};
use tokio::net::TcpStream;

use crate::{
    config::{Config, Webhook},
    web::{Io, UpstreamProxy, Verifier},
};

/// The pauses between them double from a second, so these span over an hour.
pub const MAX_ATTEMPTS: u32 = 13;
const SEND_LIMIT: Duration = Duration::from_secs(10);
const MAX_REPLY_BYTES: usize = 64 << 10;

pub struct Sender {
    verifier: Verifier,
    proxy: Option<UpstreamProxy>,
}

impl Sender {
    pub fn new(config: &Config) -> Result<Self> {
        Ok(Self { verifier: Verifier::new(config)?, proxy: config.upstream_proxy.clone() })
    }

    /// Gives the reply's body, or nothing if that is too long.
    pub async fn post(
        &self,
        Webhook { url, secret, .. }: &Webhook,
        id: &str,
        body: &str,
    ) -> Result<Bytes> {
        let now = jiff::Timestamp::now().as_second();
        let signed = hmac::sign(
            &hmac::Key::new(hmac::HMAC_SHA256, &secret.0),
            format!("{id}.{now}.{body}").as_bytes(),
        );
        let request = http::Request::post(&url.target)
            .header("content-type", "application/json")
            .header("webhook-id", id)
            .header("webhook-timestamp", now)
            .header("webhook-signature", format!("v1,{}", BASE64_STANDARD.encode(signed)));
        let (status, reply) = self.send(url, request, body).await?;
        ensure!((200..300).contains(&status), "it answered {status}");
        Ok(reply)
    }

    /// To the host of `url`. Gives the status too.
    pub async fn send(
        &self,
        url: &Url,
        request: http::request::Builder,
        body: &str,
    ) -> Result<(u16, Bytes)> {
        let (status, reply) =
            self.send_within(url, request, body, (SEND_LIMIT, MAX_REPLY_BYTES)).await?;
        Ok((status, reply.unwrap_or_default()))
    }

    /// Gives no body if the reply was cut short, or is longer than `most_bytes`.
    pub async fn send_within(
        &self,
        url: &Url,
        request: http::request::Builder,
        body: &str,
        (limit, most_bytes): (Duration, usize),
    ) -> Result<(u16, Option<Bytes>)> {
        let request = request
            .header("host", url.authority())
            .header("connection", "close")
            .body(Full::from(body.to_owned()))?;
        tokio::time::timeout(limit, self.exchange(url, request, most_bytes))
            .await
            .map_err(|_| anyhow!("it did not answer within {limit:?}"))?
    }

    async fn exchange(
        &self,
        url: &Url,
        request: http::Request<Full<Bytes>>,
        most_bytes: usize,
    ) -> Result<(u16, Option<Bytes>)> {
        let place = format!("{}:{}", url.host, url.port);
        let is_inside = matches!(url.host, Host::Address(it) if classify(it) != Reach::Public);
        let proxy = self.proxy.as_ref().filter(|_| url.secure && !is_inside);
        let mut stream = TcpStream::connect(proxy.map_or(&place, |it| &it.address)).await?;
        if let Some(proxy) = proxy {
            proxy.tunnel(&mut stream, &place).await?;
        }
        let stream: Box<dyn Io> = match url.secure {
            true => Box::new(self.verifier.secure(stream, &url.host, false).await?),
            false => Box::new(stream),
        };
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        let reply = async move {
            let response = sender.send_request(request).await?;
            let status = response.status().as_u16();
            let body = Limited::new(response.into_body(), most_bytes).collect().await;
            Ok((status, body.ok().map(|it| it.to_bytes())))
        };
        tokio::join!(reply, connection).0
    }
}
