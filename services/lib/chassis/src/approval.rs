//! What shows that a person approved a crossing: their own signed request. A row in Postgres shows nothing.

use anyhow::{Context, Result, ensure};
use jsonwebtoken::get_current_timestamp;
use prost::Message;
use redoubt_model::{digest, identity::Role, token::RunToken};
use redoubt_proto::{Approval, DecideRequest};
use serde::{Deserialize, Serialize};

use crate::{
    keys::{CLOCK_LEEWAY_SECONDS, Claims},
    signed_request::SignedRequest,
    trust::Trust,
};

/// All of a crossing that an approver is shown.
pub fn crossing_digest(kind: &str, target: &str, args: &str) -> String {
    digest(serde_json::json!([kind, target]).to_string() + args)
}

/// A request that was taken some time ago, and so has expired.
#[derive(Serialize, Deserialize)]
struct PastRequest {
    rpc: String,
    exp: u64,
    body: String,
}

impl Claims for PastRequest {
    const TYPE: &'static str = SignedRequest::TYPE;
    const LAPSES: bool = false;
}

/// What an approval must be for, as the one who checks it knows for itself.
pub struct Terms<'a> {
    pub run: &'a RunToken,
    pub digest: &'a str,
    pub other_approver: bool,
    pub life_seconds: u64,
}

impl Terms<'_> {
    /// Who approved, and their note. Their key must be live now.
    pub fn approver(&self, trust: &Trust, approval: &Approval) -> Result<(String, String)> {
        ensure!(!approval.signature.is_empty(), "nobody has signed it");
        let (person, request) = trust.person::<PastRequest>(&approval.signature)?;
        let decision = DecideRequest::decode(&*approval.signed).ok().filter(|it| {
            (&*request.rpc, &request.body) == ("Approvals/Decide", &digest(&approval.signed))
                && (it.approve, &it.id, &it.run, &*it.digest)
                    == (true, &approval.id, &self.run.run, self.digest)
        });
        let decision = decision.context("its signature is for something else")?;
        person.may(Role::Approver, &self.run.scope).map_err(anyhow::Error::msg)?;
        ensure!(
            !self.other_approver || person.name != self.run.launched_by,
            "the run's launcher signed it"
        );
        let end =
            request.exp.saturating_add(self.life_seconds).saturating_add(CLOCK_LEEWAY_SECONDS);
        ensure!(get_current_timestamp() <= end, "it was signed too long ago");
        Ok((person.name, clip_note(&decision.note)))
    }
}

pub fn clip_note(note: &str) -> String {
    redoubt_model::text::clip(note, 512).replace('\0', "")
}
