//! Certificates for services that renew theirs, and for runners and interlocks that join.

use std::time::Duration;

use redoubt_chassis::{
    certificate::{self, Subject},
    random_hex, trust,
};
use redoubt_model::{
    identity::{Person, Role, Service},
    record::{Record, kind},
    scope::Scope,
};
use redoubt_proto::RunnerInvitation;
use tonic::Status;

use crate::admission::Release;

const INVITATION_LIFE: Duration = Duration::from_secs(3600);

impl Release {
    fn certificate(
        &self,
        subject: &Subject,
        key: &str,
        life: Duration,
    ) -> Result<(String, Record), Status> {
        let issued = self.issuing.issue(subject, key, life);
        let pem = issued.map_err(|error| Status::invalid_argument(error.to_string()))?;
        let name = subject.enforcer().unwrap_or_else(|| subject.service.to_string());
        let record = self.node.recorder.record(kind::CERTIFICATE, &name).with("certificate", &*pem);
        Ok((pem, record))
    }

    /// It names whom the last one did, so it need not wait for the ledger, whose own may be the one due.
    pub fn renew_certificate(&self, subject: &Subject, key: &str) -> Result<String, Status> {
        let (pem, record) = self.certificate(subject, key, certificate::LIFE)?;
        self.node.recorder.keep(record.by(subject.service.name(), &Scope::ALL).allowed("renewal"));
        Ok(pem)
    }

    /// For the port at which agents with a token, or the router's callers, reach a door.
    pub fn certify_door(&self, door: Service, host: &str, key: &str) -> Result<String, Status> {
        if ![Service::Egress, Service::Gateway, Service::Release].contains(&door) {
            return Err(Status::permission_denied(format!("{door} has no door")));
        }
        if host.trim_end_matches('.').eq_ignore_ascii_case(redoubt_chassis::provision::SUPERUSER) {
            return Err(Status::permission_denied("that name is the database's"));
        }
        let issued = self.issuing.issue_for_host(host, key, Some(certificate::LIFE));
        let pem = issued.map_err(|error| Status::invalid_argument(error.to_string()))?;
        let record = self.node.recorder.record(kind::CERTIFICATE, host).with("certificate", &*pem);
        self.node.recorder.keep(record.by(door.name(), &Scope::ALL).allowed("door"));
        Ok(pem)
    }

    pub async fn invite(
        &self,
        owner: &Person,
        service: Service,
        key: &str,
    ) -> Result<RunnerInvitation, Status> {
        let instance = random_hex(4);
        let subject = Subject { service, instance: Some(instance.clone()), generation: 0 };
        let (certificate, record) = self.certificate(&subject, key, INVITATION_LIFE)?;
        let unavailable = |error: anyhow::Error| Status::unavailable(format!("{error:#}"));
        let trust =
            trust::public_files(&self.node.home).map_err(unavailable)?.into_iter().collect();
        let record = record.by(&owner.name, &Scope::ALL).allowed_as(Role::Owner);
        self.node.recorder.commit(record).await.map_err(unavailable)?;
        Ok(RunnerInvitation { certificate, instance, trust })
    }
}
