//! The certificate authority of TLS inspection. It is made when first needed, and only agents are
//! told to trust it.

use std::time::{Duration, SystemTime};

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, KeyPair, KeyUsagePurpose};
use redoubt_proto::InspectionAuthority;
use tonic::Status;

use crate::{admission::Release, database::bounded};

const DAY: Duration = Duration::from_secs(86_400);
const LIFE_DAYS: u32 = 20 * 365;

fn generate(deployment: &str) -> Result<InspectionAuthority, rcgen::Error> {
    let (mut params, key, now) =
        (CertificateParams::default(), KeyPair::generate()?, SystemTime::now());
    params.distinguished_name.push(DnType::CommonName, format!("Redoubt inspection {deployment}"));
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    (params.not_before, params.not_after) = ((now - DAY).into(), (now + DAY * LIFE_DAYS).into());
    Ok(InspectionAuthority {
        certificate: params.self_signed(&key)?.pem(),
        key: key.serialize_pem(),
    })
}

impl Release {
    /// The certificate that a run must trust, or nothing if none of its hosts is inspected.
    pub async fn authority_for(
        &self,
        profile: &redoubt_model::profile::Profile,
    ) -> Result<String, Status> {
        Ok(if profile.inspects() {
            self.inspection_authority().await?.certificate
        } else {
            String::new()
        })
    }

    pub async fn inspection_authority(&self) -> Result<InspectionAuthority, Status> {
        let select = || {
            sqlx::query_as::<_, (String, Vec<u8>)>(
                "SELECT certificate, sealed_key FROM release.authority",
            )
        };
        let (certificate, sealed) = match bounded(select().fetch_optional(&self.pool)).await? {
            Some(stored) => stored,
            None => {
                let new = generate(&self.node.trust.deployment)
                    .map_err(|it| Status::internal(it.to_string()))?;
                // Of two replicas that make one at once, the first is kept.
                let insert = sqlx::query(
                    "INSERT INTO release.authority (certificate, sealed_key) VALUES ($1, $2) ON CONFLICT DO NOTHING",
                );
                let insert = insert
                    .bind(&new.certificate)
                    .bind(self.sealing.seal(&new.key, &new.certificate)?);
                bounded(insert.execute(&self.pool)).await?;
                bounded(select().fetch_one(&self.pool)).await?
            }
        };
        Ok(InspectionAuthority { key: self.sealing.open(&sealed, &certificate)?, certificate })
    }
}
