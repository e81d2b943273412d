//! The enforcers that must confirm a freeze, and how an order is handed to one.

use std::time::{Duration, Instant};

use redoubt_model::{
    freeze::{Confirmation, Reply},
    identity::Service,
    scope::Scope,
};
use redoubt_proto::{SignedOrder, enforcer_client::EnforcerClient};
use serde::{Deserialize, Serialize};
use tonic::transport::Channel;

use crate::{ms_since, net::Address, within};

/// The code of a delivery that reached another replica than it was meant for.
pub const MISDELIVERED: tonic::Code = tonic::Code::AlreadyExists;

/// An enforcer on the roster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Enrolment {
    pub id: String,
    pub service: Service,
    pub address: String,
    /// Where people reach it, if that is not `address`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub public: Option<String>,
    /// For a door, where agents with a token reach it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub door: Option<String>,
    /// Whether its certificate fixes its id, as a runner's from another host does.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub joined: bool,
    /// For an interlock, the scope of its rig.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scope: Option<Scope>,
}

impl Enrolment {
    /// Whether this may be `other` under a new id, after it lost its state. It may as well be another
    /// replica behind the same address. One that joined never changes its id.
    pub fn may_succeed(&self, other: &Self) -> bool {
        let same_place = (self.service, &self.address) == (other.service, &other.address);
        self.id != other.id && same_place && !self.joined && !other.joined
    }

    /// Whether it is only an address from the settings, where any replica may answer.
    pub fn is_nameless(&self) -> bool {
        self.id == self.service.name()
    }

    /// A device that is switched off must not leave every other scope's freeze unconfirmed.
    pub fn must_confirm(&self, frozen: &Scope) -> bool {
        self.scope.as_ref().is_none_or(|own| own.overlaps(frozen))
    }

    pub fn for_people(&self) -> Address {
        Address::announced(self.public.as_ref().unwrap_or(&self.address))
    }

    /// Leaves out services that are newer than this program.
    pub fn read_all(listed: &[redoubt_proto::Enrolment]) -> Vec<Self> {
        let read = |it: &redoubt_proto::Enrolment| {
            let redoubt_proto::Enrolment { id, service, address, public, door, joined, .. } =
                it.clone();
            let scope = it.scope.as_ref().and_then(|it| it.parse().ok());
            Some(Self { id, service: service.parse().ok()?, address, public, door, joined, scope })
        };
        listed.iter().filter_map(read).collect()
    }

    /// Hands the enforcer an order. The status is for callers that must tell refusal from silence.
    pub async fn deliver(
        &self,
        channel: Channel,
        order: SignedOrder,
        start: Instant,
        limit: Duration,
    ) -> (Confirmation, tonic::Code) {
        let answer = within(limit, EnforcerClient::new(channel).deliver(order)).await;
        let answer = answer.and_then(|it| match it.enforcer == self.id || self.is_nameless() {
            true => Ok(it),
            false => Err(tonic::Status::new(
                MISDELIVERED,
                format!("{} answers at its address", it.enforcer),
            )),
        });
        let (reply, stopped, error, code) = match answer {
            Ok(response) => (Reply::Confirmed, response, None, tonic::Code::Ok),
            Err(status) => (
                Reply::Unconfirmed,
                Default::default(),
                Some(status.message().to_owned()),
                status.code(),
            ),
        };
        let (enforcer, service) = (self.id.clone(), self.service);
        (
            Confirmation {
                enforcer,
                service,
                reply,
                ms: ms_since(start),
                runs: stopped.runs,
                releases: stopped.releases,
                notes: stopped.notes,
                error,
            },
            code,
        )
    }
}

impl From<&Enrolment> for redoubt_proto::Enrolment {
    fn from(from: &Enrolment) -> Self {
        Self {
            id: from.id.clone(),
            service: from.service.to_string(),
            address: from.address.clone(),
            public: from.public.clone(),
            door: from.door.clone(),
            leased: false,
            joined: from.joined,
            scope: from.scope.as_ref().map(ToString::to_string),
        }
    }
}

/// A door is announced as HOST:PORT, or with `https://` before that.
pub fn door_url(door: &str) -> String {
    if door.contains("://") { door.into() } else { format!("http://{door}") }
}
