//! Services' certificates: what they say, who issues them, and when they are due for renewal.

use std::{
    collections::BTreeSet,
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use jiff::{SignedDuration, Timestamp};
use parking_lot::RwLock;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, SubjectPublicKeyInfo,
};
use redoubt_model::{freeze::OrderId, identity::Service};
use rustls::{
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::CertifiedKey,
};

use crate::{files, home::Home, order_journal::OrderJournal, tls};

pub const LIFE: Duration = Duration::from_secs(30 * 86_400);
/// A certificate is dated this far back, for hosts whose clocks are behind.
const SKEW: Duration = Duration::from_secs(3600);
const SERVICES: &str = ".service.redoubt.internal";
const GENERATIONS: &str = ".generation.redoubt.internal";
const INSTANCES: &str = ".instance.redoubt.internal";

/// Whom a certificate names.
#[derive(Clone, Debug)]
pub struct Subject {
    pub service: Service,
    /// For a runner or an interlock that joined, so that it can be retired alone.
    pub instance: Option<String>,
    /// How often the service's certificates had been revoked when its line of renewals began.
    pub generation: usize,
}

/// The revocations of each service's certificates that are known, by their orders' ids.
#[derive(Clone, Debug, Default)]
pub struct Revocations(Arc<RwLock<BTreeSet<(Service, OrderId)>>>);

impl Revocations {
    pub fn add(&self, service: Service, order: OrderId) {
        self.0.write().insert((service, order));
    }

    pub fn all(&self) -> BTreeSet<(Service, OrderId)> {
        self.0.read().clone()
    }

    /// Those that the journals under these homes have.
    pub fn under(homes: &[Home]) -> Self {
        let own = Self::default();
        for order in homes.iter().flat_map(OrderJournal::revocations_of_certificates) {
            own.add(order.0, order.1);
        }
        own
    }

    pub fn generation(&self, service: Service) -> usize {
        self.0.read().iter().filter(|it| it.0 == service).count()
    }

    /// One that joined is retired instead.
    pub fn covers(&self, subject: &Subject) -> bool {
        subject.instance.is_none() && subject.generation < self.generation(subject.service)
    }
}

impl Subject {
    pub(crate) fn name_of(service: Service) -> String {
        format!("{service}{SERVICES}")
    }

    /// For a certificate that has been verified.
    pub(crate) fn of(certificate: &CertificateDer<'_>) -> Option<Self> {
        let parsed = webpki::EndEntityCert::try_from(certificate).ok()?;
        let under = |domain| parsed.valid_dns_names().find_map(|name| name.strip_suffix(domain));
        Some(Self {
            service: under(SERVICES)?.parse().ok()?,
            instance: under(INSTANCES).map(str::to_owned),
            generation: under(GENERATIONS).and_then(|it| it.parse().ok()).unwrap_or(0),
        })
    }

    /// Its id on the roster, if the certificate fixes that.
    pub fn enforcer(&self) -> Option<String> {
        self.instance.as_ref().map(|instance| format!("{}-{instance}", self.service))
    }
}

pub struct Issuing(Issuer<'static, KeyPair>);

impl Issuing {
    pub(crate) fn key_path(home: &Home) -> PathBuf {
        home.keys().join("authority/tls.key")
    }

    pub(crate) fn create(home: &Home) -> Result<()> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "Redoubt services");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;
        files::replace(&Self::key_path(home), authority.key().serialize_pem())?;
        files::replace(&home.trust().join("authority.crt"), authority.pem())
    }

    pub fn load(home: &Home) -> Result<Self> {
        let key = KeyPair::from_pem(&files::read(&Self::key_path(home))?)?;
        Ok(Self(Issuer::from_ca_cert_pem(&files::read(&home.trust().join("authority.crt"))?, key)?))
    }

    /// The certificate of `freeze` never expires: the stop must not depend on another service.
    pub fn issue(&self, subject: &Subject, public_key: &str, life: Duration) -> Result<String> {
        let instance = subject.instance.iter().map(|instance| format!("{instance}{INSTANCES}"));
        let names: Vec<_> = [Subject::name_of(subject.service)]
            .into_iter()
            .chain(instance)
            .chain([format!("{}{GENERATIONS}", subject.generation)])
            .collect();
        let mut params = CertificateParams::new(names)?;
        params.extended_key_usages.push(ExtendedKeyUsagePurpose::ClientAuth);
        let life = (subject.service != Service::Freeze).then_some(life);
        self.sign(params, subject.service.name(), public_key, life)
    }

    /// For a server that agents or Postgres's clients know by `host`. It names no service.
    pub fn issue_for_host(
        &self,
        host: &str,
        public_key: &str,
        life: Option<Duration>,
    ) -> Result<String> {
        ensure!(
            !host.contains('*') && !host.to_lowercase().contains(".redoubt.internal"),
            "{host:?} is no host's name"
        );
        self.sign(CertificateParams::new([host.to_owned()])?, "Redoubt", public_key, life)
    }

    fn sign(
        &self,
        mut params: CertificateParams,
        name: &str,
        public_key: &str,
        life: Option<Duration>,
    ) -> Result<String> {
        params.distinguished_name.push(DnType::CommonName, name);
        params.use_authority_key_identifier_extension = true;
        params.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
        if let Some(life) = life {
            let now = SystemTime::now();
            (params.not_before, params.not_after) = ((now - SKEW).into(), (now + life).into());
        }
        let key = SubjectPublicKeyInfo::from_pem(public_key).context("this is not a public key")?;
        Ok(params.signed_by(&key, &self.0)?.pem())
    }

    /// Gives the service a new identity in `home` unless it has one that is neither due nor revoked.
    pub fn refresh(&self, home: &Home, service: Service, revocations: &Revocations) -> Result<()> {
        let own = Identity::load(home, service).ok();
        let generation = own.as_ref().map_or(0, |it| it.generation);
        let least = revocations.generation(service);
        if own.is_some_and(|it| !it.is_due()) && generation >= least {
            return Ok(());
        }
        let subject = Subject { service, instance: None, generation: generation.max(least) };
        let key = NewKey::generate()?;
        Identity::save(home, service, &key.with(&self.issue(&subject, &key.public(), LIFE)?))
    }
}

/// A key that has yet to get its certificate.
pub struct NewKey(KeyPair);

impl NewKey {
    pub fn generate() -> Result<Self> {
        Ok(Self(KeyPair::generate()?))
    }

    pub fn public(&self) -> String {
        self.0.public_key_pem()
    }

    /// Both as one text, so that they are replaced in one step.
    pub fn with(&self, certificate: &str) -> String {
        self.0.serialize_pem() + certificate
    }
}

/// A service's key and certificate.
#[derive(Clone, Debug)]
pub struct Identity {
    pub(crate) key: Arc<CertifiedKey>,
    /// One that joined has them all.
    pub(crate) generation: usize,
    pub expires: Timestamp,
    due: Timestamp,
}

impl Identity {
    fn path(home: &Home, service: Service) -> PathBuf {
        home.keys().join(service.name()).join("tls.pem")
    }

    pub fn save(home: &Home, service: Service, pem: &str) -> Result<()> {
        files::replace(&Self::path(home, service), pem)?;
        // The older pair of files, whose certificate never expires.
        for ending in ["key", "crt"] {
            let _ = std::fs::remove_file(Self::path(home, service).with_extension(ending));
        }
        Ok(())
    }

    pub fn load(home: &Home, service: Service) -> Result<Self> {
        let path = Self::path(home, service);
        let older = |ending| files::read(&path.with_extension(ending));
        let pem = files::read(&path).or_else(|error| {
            older("key").and_then(|key| Ok(key + &older("crt")?)).or(Err(error))
        })?;
        Self::parse(service, &pem).with_context(|| format!("{} is damaged", path.display()))
    }

    /// Due after a third of its life, which leaves the rest for `release` to be away.
    pub(crate) fn parse(service: Service, pem: &str) -> Result<Self> {
        let certificate = CertificateDer::from_pem_slice(pem.as_bytes())?;
        let validity = x509_parser::parse_x509_certificate(&certificate)?.1.validity().clone();
        let issued = Timestamp::from_second(validity.not_before.timestamp())? + SKEW;
        let expires = Timestamp::from_second(validity.not_after.timestamp())?;
        let life = expires.duration_since(issued).min(SignedDuration::try_from(LIFE)?);
        let due = if service == Service::Freeze { Timestamp::MAX } else { issued + life / 3 };
        let subject = Subject::of(&certificate).filter(|it| it.instance.is_none());
        let generation = subject.map_or(usize::MAX, |it| it.generation);
        let key = PrivateKeyDer::from_pem_slice(pem.as_bytes())?;
        let key = Arc::new(CertifiedKey::from_der(vec![certificate], key, &tls::provider())?);
        Ok(Self { key, generation, expires, due })
    }

    pub fn is_due(&self) -> bool {
        Timestamp::now() >= self.due
    }
}
