//! Reaching the outside: whose certificates are believed, and the proxy that may stand between.

use std::{io, sync::Arc};

use anyhow::{Context, Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use redoubt_model::{host::Host, url::Url};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, ServerName, pem::PemObject},
};
use serde::Deserialize;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::{config::Config, files, tls};

const MAX_HEAD_BYTES: usize = 16 << 10;

/// Any two-way stream.
pub trait Io: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Io for T {}

/// The system's authorities, and those of `extra_ca`.
pub fn roots(config: &Config) -> Result<Vec<CertificateDer<'static>>> {
    let mut roots = rustls_native_certs::load_native_certs().certs;
    if let Some(path) = &config.extra_ca {
        let text = files::read(path).context("extra_ca")?;
        let extra = CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>();
        let extra = extra.unwrap_or_default();
        ensure!(!extra.is_empty(), "extra_ca: {} holds no PEM certificate", path.display());
        roots.extend(extra);
    }
    Ok(roots)
}

/// What an agent is to trust: `roots`, and `own` in PEM.
pub fn bundle(roots: &[CertificateDer<'_>], own: &str) -> String {
    let lines = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    let encode =
        |it: &CertificateDer<'_>| pem::encode_config(&pem::Pem::new("CERTIFICATE", &**it), lines);
    roots.iter().map(encode).collect::<String>() + own
}

/// The variables by which programs find a bundle.
pub const BUNDLE_VARIABLES: [&str; 11] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "npm_config_cafile",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
    "DENO_CERT",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
];

/// TLS to origins. Nothing turns verification off.
pub struct Verifier {
    http1: TlsConnector,
    either: TlsConnector,
}

impl Verifier {
    pub fn new(config: &Config) -> Result<Self> {
        Self::trusting(roots(config)?)
    }

    /// For the doors, whose certificates may be from the deployment's own authority.
    pub fn for_doors(home: &crate::home::Home, config: &Config) -> Result<Self> {
        let own = CertificateDer::from_pem_file(home.trust().join("authority.crt"))?;
        Self::trusting(roots(config)?.into_iter().chain([own]).collect())
    }

    fn trusting(roots: Vec<CertificateDer<'static>>) -> Result<Self> {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots);
        let base = ClientConfig::builder_with_provider(tls::provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(store)
            .with_no_client_auth();
        let offering = |protocols: &[&str]| {
            let mut config = base.clone();
            config.alpn_protocols = protocols.iter().map(|it| it.as_bytes().to_vec()).collect();
            TlsConnector::from(Arc::new(config))
        };
        Ok(Self { http1: offering(&["http/1.1"]), either: offering(&["h2", "http/1.1"]) })
    }

    pub async fn secure<S: Io>(
        &self,
        stream: S,
        host: &Host,
        offer_h2: bool,
    ) -> io::Result<TlsStream<S>> {
        let name = match host {
            Host::Name(name) => ServerName::try_from(name.clone()).map_err(io::Error::other)?,
            Host::Address(address) => ServerName::from(*address),
        };
        let connected =
            if offer_h2 { &self.either } else { &self.http1 }.connect(name, stream).await;
        connected.map_err(|error| match error.to_string() {
            cause if cause.contains("certificate") => io::Error::other(format!(
                "{cause}. If a private authority signed it, name that in `extra_ca` and restart Redoubt"
            )),
            _ => error,
        })
    }
}

/// A corporate HTTP proxy.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct UpstreamProxy {
    /// As HOST:PORT.
    pub address: String,
    /// The value of `Proxy-Authorization`.
    pub authorization: Option<String>,
}

impl TryFrom<String> for UpstreamProxy {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let form = || {
            r#"write it as "http://proxy.example.com:3128", with user:password@ if it needs them"#
                .to_owned()
        };
        let rest = text.strip_prefix("http://").ok_or_else(form)?;
        let (user, place) = rest.rsplit_once('@').map_or((None, rest), |(a, b)| (Some(a), b));
        let url: Url = format!("http://{place}").parse().map_err(|_| form())?;
        let basic = |user| {
            BASE64_STANDARD.encode(Vec::from_iter(percent_encoding::percent_decode_str(user)))
        };
        Ok(Self {
            address: format!("{}:{}", url.host, url.port),
            authorization: user.map(|user| format!("Basic {}", basic(user))),
        })
    }
}

impl UpstreamProxy {
    /// Turns a connection to the proxy into one to `destination`.
    pub async fn tunnel(&self, stream: &mut impl Io, destination: &str) -> io::Result<()> {
        let credentials =
            self.authorization.as_ref().map(|it| format!("proxy-authorization: {it}\r\n"));
        let head = format!(
            "CONNECT {destination} HTTP/1.1\r\nhost: {destination}\r\n{}\r\n",
            credentials.unwrap_or_default()
        );
        stream.write_all(head.as_bytes()).await?;
        match read_status(stream).await? {
            200..300 => Ok(()),
            status => Err(io::Error::other(format!("the upstream proxy answered {status}"))),
        }
    }
}

/// Reads a response's head, and not a byte more.
async fn read_status(stream: &mut impl Io) -> io::Result<u16> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") && head.len() < MAX_HEAD_BYTES {
        head.push(stream.read_u8().await?);
    }
    let mut headers = [httparse::EMPTY_HEADER; 100];
    let mut response = httparse::Response::new(&mut headers);
    response.parse(&head).map_err(io::Error::other)?;
    response.code.ok_or(io::ErrorKind::InvalidData.into())
}
