//! Mutual TLS. A service's certificate names it; people present none, and sign each request.

use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::RwLock;
use redoubt_model::identity::Service;
use rustls::{
    ClientConfig, RootCertStore, ServerConfig, SignatureScheme,
    client::ResolvesClientCert,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert, WebPkiClientVerifier},
    sign::CertifiedKey,
    version::TLS13,
};

use crate::{certificate::Identity, files, home::Home};

/// The identity that new connections present. Those already made outlast a renewal.
#[derive(Debug)]
pub(crate) struct Presented(pub RwLock<Identity>);

impl Presented {
    pub fn load(home: &Home, service: Service) -> Result<Arc<Self>> {
        Ok(Arc::new(Self(RwLock::new(Identity::load(home, service)?))))
    }
}

impl ResolvesServerCert for Presented {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.0.read().key.clone())
    }
}

impl ResolvesClientCert for Presented {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        Some(self.0.read().key.clone())
    }

    fn has_certs(&self) -> bool {
        true
    }
}

pub fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

fn roots(home: &Home) -> Result<Arc<RootCertStore>> {
    let (path, mut roots) = (home.trust().join("authority.crt"), RootCertStore::empty());
    let authority = CertificateDer::from_pem_slice(files::read(&path)?.as_bytes());
    roots.add(authority.with_context(|| format!("{} is not PEM", path.display()))?)?;
    Ok(Arc::new(roots))
}

/// For connecting as `service`, or with `None` as a person.
pub fn client_config(home: &Home, service: Option<Service>) -> Result<Arc<ClientConfig>> {
    presenting(home, service.map(|service| Presented::load(home, service)).transpose()?)
}

pub(crate) fn presenting(home: &Home, own: Option<Arc<Presented>>) -> Result<Arc<ClientConfig>> {
    let builder = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])?
        .with_root_certificates(roots(home)?);
    let mut config = match own {
        Some(own) => builder.with_client_cert_resolver(own),
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(Arc::new(config))
}

pub(crate) fn server_config(home: &Home, own: Arc<Presented>) -> Result<Arc<ServerConfig>> {
    let verifier = WebPkiClientVerifier::builder_with_provider(roots(home)?, provider())
        .allow_unauthenticated()
        .build()?;
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])?
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(own);
    config.alpn_protocols = vec![b"h2".to_vec()];
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config))
}

/// For agents and the router's callers, who show a token and no certificate.
pub fn door_config(pem: &str, offers_http2: bool) -> Result<Arc<ServerConfig>> {
    let chain = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<_, _>>()?;
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, PrivateKeyDer::from_pem_slice(pem.as_bytes())?)?;
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    config.alpn_protocols.extend(offers_http2.then(|| b"h2".to_vec()));
    Ok(Arc::new(config))
}
