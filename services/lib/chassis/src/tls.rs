//! Mutual TLS. A service's certificate names it; people present none, and sign each request.

use std::sync::Arc;

use anyhow::{Context, Result};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use redoubt_model::identity::Service;
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
    version::TLS13,
};

use crate::{files, home::Home};

const DOMAIN: &str = ".service.redoubt.internal";

pub(crate) fn server_name(service: Service) -> String {
    format!("{service}{DOMAIN}")
}

/// Which service a verified certificate belongs to.
pub(crate) fn service_of(certificate: &CertificateDer<'_>) -> Option<Service> {
    let parsed = webpki::EndEntityCert::try_from(certificate).ok()?;
    parsed.valid_dns_names().find_map(|name| name.strip_suffix(DOMAIN)?.parse().ok())
}

pub(crate) fn issue_certificates(home: &Home) -> Result<()> {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "Redoubt services");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let authority = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;
    files::replace(&home.keys().join("authority/tls.key"), authority.key().serialize_pem())?;
    files::replace(&home.trust().join("authority.crt"), authority.pem())?;
    for service in Service::ALL {
        let mut params = CertificateParams::new([server_name(service)])?;
        params.distinguished_name.push(DnType::CommonName, service.name());
        params.use_authority_key_identifier_extension = true;
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        let (key, folder) = (KeyPair::generate()?, home.keys().join(service.name()));
        files::replace(&folder.join("tls.crt"), params.signed_by(&key, &authority)?.pem())?;
        files::replace(&folder.join("tls.key"), key.serialize_pem())?;
    }
    Ok(())
}

fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

fn read_pem<T: PemObject>(path: &std::path::Path) -> Result<T> {
    T::from_pem_slice(files::read(path)?.as_bytes())
        .with_context(|| format!("{} is not PEM", path.display()))
}

fn roots(home: &Home) -> Result<Arc<RootCertStore>> {
    let mut roots = RootCertStore::empty();
    roots.add(read_pem(&home.trust().join("authority.crt"))?)?;
    Ok(Arc::new(roots))
}

fn identity(
    home: &Home,
    service: Service,
) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
    let folder = home.keys().join(service.name());
    Ok((vec![read_pem(&folder.join("tls.crt"))?], read_pem(&folder.join("tls.key"))?))
}

/// For connecting as `service`, or with `None` as a person.
pub fn client_config(home: &Home, service: Option<Service>) -> Result<Arc<ClientConfig>> {
    let builder = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])?
        .with_root_certificates(roots(home)?);
    let mut config = match service {
        Some(service) => {
            let (chain, key) = identity(home, service)?;
            builder.with_client_auth_cert(chain, key)?
        }
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(Arc::new(config))
}

pub(crate) fn server_config(home: &Home, service: Service) -> Result<Arc<ServerConfig>> {
    let verifier = WebPkiClientVerifier::builder_with_provider(roots(home)?, provider())
        .allow_unauthenticated()
        .build()?;
    let (chain, key) = identity(home, service)?;
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])?
        .with_client_cert_verifier(verifier)
        .with_single_cert(chain, key)?;
    config.alpn_protocols = vec![b"h2".to_vec()];
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config))
}
