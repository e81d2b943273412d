//! The certificates with which the door stands in for inspected hosts.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use parking_lot::Mutex;
use rcgen::{
    CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};
use redoubt_chassis::{Node, tls};
use redoubt_model::{
    host::Host,
    identity::Service,
    policy::{Advice, Denial, rule},
};
use redoubt_proto::{AuthorityRequest, secrets_client::SecretsClient};
use rustls::{ServerConfig, pki_types::PrivatePkcs8KeyDer};
use tokio::sync::OnceCell;

const CALL_LIMIT: Duration = Duration::from_secs(8);
const DAY: Duration = Duration::from_secs(86_400);
const MAX_REMEMBERED: usize = 1024;

pub struct Mint {
    node: Arc<Node>,
    /// From `release`, and only ever in memory.
    authority: OnceCell<Issuer<'static, KeyPair>>,
    minted: Mutex<BTreeMap<Host, (SystemTime, Arc<ServerConfig>)>>,
}

fn mint(
    host: &Host,
    authority: &Issuer<'_, KeyPair>,
    now: SystemTime,
) -> Result<Arc<ServerConfig>> {
    let (key, name) = (KeyPair::generate()?, host.to_string());
    let mut params = CertificateParams::new([name.trim_matches(['[', ']']).to_owned()])?;
    params.distinguished_name.push(DnType::CommonName, "Inspected by Redoubt");
    params.is_ca = IsCa::ExplicitNoCa;
    params.use_authority_key_identifier_extension = true;
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    (params.not_before, params.not_after) = ((now - DAY).into(), (now + DAY * 7).into());
    let chain = vec![params.signed_by(&key, authority)?.der().clone()];
    let mut config = ServerConfig::builder_with_provider(tls::provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into())?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    // Python's threaded WebSocket client can lose its first request if a ticket comes while it writes.
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config))
}

impl Mint {
    pub fn new(node: Arc<Node>) -> Self {
        Self { node, authority: OnceCell::new(), minted: Mutex::default() }
    }

    async fn fetch(&self) -> Result<Issuer<'static, KeyPair>> {
        let ask =
            |channel, request| async move { SecretsClient::new(channel).authority(request).await };
        let own =
            self.node.replicas(Service::Release).send(CALL_LIMIT, &AuthorityRequest {}, ask).await;
        let own = own.map_err(|status| anyhow::anyhow!("{}", status.message()))?;
        Ok(Issuer::from_ca_cert_pem(&own.certificate, KeyPair::from_pem(&own.key)?)?)
    }

    pub async fn config_for(&self, host: &Host) -> Result<Arc<ServerConfig>, Denial> {
        let now = SystemTime::now();
        let known = self.minted.lock().get(host).cloned();
        if let Some((_, config)) =
            known.filter(|(made, _)| now.duration_since(*made).is_ok_and(|age| age < DAY))
        {
            return Ok(config);
        }
        let config = self
            .authority
            .get_or_try_init(|| self.fetch())
            .await
            .and_then(|it| mint(host, it, now));
        let config = config.map_err(|error| {
            Denial::new(
                rule::INSPECTION,
                Advice::Wait,
                format!("no certificate can be made for this host: {error}"),
            )
        })?;
        let mut minted = self.minted.lock();
        if minted.len() >= MAX_REMEMBERED {
            minted.clear();
        }
        minted.insert(host.clone(), (now, config.clone()));
        Ok(config)
    }
}
