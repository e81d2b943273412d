//! Every caller on every RPC, against the matrix in `authorisation.toml`.

use std::collections::{BTreeMap, BTreeSet};

use prost::Message;
use redoubt_chassis::{keys::SigningKey, orders, signed_request};
use redoubt_model::{freeze::Action, identity::Service};
use redoubt_proto::SignedOrder;
use tonic::{Code, Request};

use crate::deployment::Deployment;

const ROLES: [&str; 5] = ["operator", "approver", "auditor", "owner", "emergency"];

fn matrix() -> BTreeMap<String, BTreeSet<String>> {
    toml::from_str(include_str!("authorisation.toml")).unwrap()
}

/// Each RPC of the API, and whether it takes an order.
fn rpcs() -> BTreeMap<String, bool> {
    let files = prost_types::FileDescriptorSet::decode(redoubt_proto::DESCRIPTORS).unwrap().file;
    let methods = files
        .iter()
        .flat_map(|file| &file.service)
        .flat_map(|service| service.method.iter().map(move |method| (service, method)));
    methods
        .map(|(service, method)| {
            (
                format!("{}/{}", service.name(), method.name()),
                method.input_type().ends_with(".SignedOrder"),
            )
        })
        .collect()
}

struct Caller {
    name: String,
    certificate: Option<Service>,
    key: Option<SigningKey>,
}

/// Whether the call gets past authorisation. Apart from orders, it is made with an empty message.
async fn is_let_in(
    deployment: &Deployment,
    caller: &Caller,
    server: Service,
    rpc: &str,
    takes_order: bool,
) -> bool {
    let mut message = SignedOrder::default();
    if takes_order {
        let action = match rpc {
            "Freeze/Thaw" => Action::Thaw { lifts: "nothing".into() },
            "Freeze/Amend" => Action::Retire { enforcer: "nobody".into() },
            _ => Action::Freeze,
        };
        let unknown = SigningKey::generate().unwrap();
        let key = caller.key.as_ref().unwrap_or(&unknown);
        message.jwt =
            orders::sign(key, &deployment.id, action, "unused".parse().unwrap(), "").unwrap();
    }
    let request = match &caller.key {
        Some(key) => signed_request::sign(key, &deployment.id, (rpc, None), message).unwrap(),
        None => Request::new(message),
    };
    let request = request.map(tokio_stream::once);
    let mut client = tonic::client::Grpc::new(deployment.channel(caller.certificate, server));
    client.ready().await.unwrap();
    let path: http::uri::PathAndQuery = format!("/redoubt.v1.{rpc}").parse().unwrap();
    let answer = client
        .streaming(request, path, tonic_prost::ProstCodec::<SignedOrder, ()>::default())
        .await;
    let code = answer.err().map_or(Code::Ok, |status| status.code());
    if rpc.starts_with("Tools/") {
        return code != Code::Unimplemented;
    }
    assert!(
        !matches!(code, Code::Unimplemented | Code::Unavailable | Code::Unknown),
        "{rpc} as {}: {code}",
        caller.name
    );
    !matches!(code, Code::Unauthenticated | Code::PermissionDenied)
}

#[test]
fn every_rpc_is_in_the_matrix() {
    assert_eq!(Vec::from_iter(rpcs().keys()), Vec::from_iter(matrix().keys()));
}

#[tokio::test]
async fn each_rpc_lets_in_exactly_the_callers_of_the_matrix() {
    let deployment = Deployment::up();
    deployment.certify_interlock();

    let person = |name: &str, key| Caller { name: name.into(), certificate: None, key };
    let mut callers =
        vec![person("anonymous", None), person("stranger", SigningKey::generate().ok())];
    callers.extend(ROLES.map(|role| person(role, Some(deployment.trust(role)))));
    callers.extend(Service::SENDERS.map(|service| Caller {
        name: service.to_string(),
        certificate: Some(service),
        key: None,
    }));

    // Its copy of the trust files is made now.
    let _interlock = deployment.start_interlock().await;
    let (matrix, mut refusals) = (matrix(), 0);
    for (rpc, takes_order) in rpcs() {
        let servers = match rpc.split('/').next().unwrap() {
            "Enforcer" => [
                &Service::ENFORCERS[..],
                &[Service::Ledger, Service::Quota, Service::Monitor, Service::Interlock],
            ]
            .concat(),
            "Approvals" | "Pins" | "Releases" | "Secrets" => vec![Service::Release],
            "Tools" => vec![Service::Gateway],
            name => vec![name.to_lowercase().parse().unwrap()],
        };
        for server in servers {
            let mut let_in = BTreeSet::new();
            for caller in &callers {
                if is_let_in(&deployment, caller, server, &rpc, takes_order).await {
                    let_in.insert(caller.name.clone());
                }
            }
            assert_eq!(let_in, matrix[&rpc], "{rpc} on {server}");
            refusals += if rpc.starts_with("Tools/") { 0 } else { callers.len() - let_in.len() };
        }
    }
    // Stopping hands the ledger whatever is still on its way.
    deployment.succeeds(&["down"]);
    deployment.succeeds(&["up"]);
    // The interlock's own follow once it has found the ledger again.
    assert!(
        (0..600)
            .any(|_| deployment.rows(&["audit", "log", "--decision", "deny"]).len() >= refusals)
    );
}
