//! What a service refuses even from a caller who may call it.

use std::sync::Arc;

use redoubt_chassis::{
    files,
    home::Home,
    keys::SigningKey,
    link::Link,
    net,
    orders::{self, Receipt},
    provision::ensure_provisioned,
    signed_request, tls,
};
use redoubt_model::{
    freeze::Action, identity::Service, profile::Profile, scope::Scope, token::RunToken,
};
use redoubt_proto::{
    AppendRequest, ListRequest, Open, RenewRequest, SignedOrder, egress_client::EgressClient,
    enforcer_client::EnforcerClient, freeze_client::FreezeClient, ledger_client::LedgerClient,
    runner_client::RunnerClient,
};
use rustls::ClientConfig;
use tonic::Code;

use crate::deployment::Deployment;

#[tokio::test]
async fn certificates_and_signatures_of_another_deployment_count_for_nothing() {
    let (deployment, folder) = (Deployment::up(), tempfile::tempdir().unwrap());
    let other = Home::at(folder.path()).unwrap();
    ensure_provisioned(&other, "someone").unwrap();
    let append = async |config: Arc<ClientConfig>, expecting| {
        let channel = net::channel(
            config,
            Default::default(),
            expecting,
            deployment.address(Service::Ledger),
        );
        LedgerClient::new(channel).append(AppendRequest::default()).await.is_ok()
    };
    let egress_of = |home| tls::client_config(home, Some(Service::Egress)).unwrap();
    assert!(append(egress_of(&deployment.home), Service::Ledger).await);
    assert!(
        !append(egress_of(&deployment.home), Service::Freeze).await,
        "one service passed for another"
    );
    assert!(!append(egress_of(&other), Service::Ledger).await, "a foreign server was believed");
    let authority = files::read(&deployment.home.trust().join("authority.crt")).unwrap();
    files::replace(&other.trust().join("authority.crt"), authority).unwrap();
    assert!(!append(egress_of(&other), Service::Ledger).await, "a foreign client was believed");

    let key = deployment.trust("operator");
    let list = async |audience: &str, rpc| {
        let request =
            signed_request::sign(&key, audience, (rpc, None), ListRequest::default()).unwrap();
        RunnerClient::new(deployment.channel(None, Service::Runner)).list(request).await.is_ok()
    };
    assert!(list(&deployment.id, "Runner/List").await);
    assert!(!list("another", "Runner/List").await && !list(&deployment.id, "Runner/Logs").await);
}

#[tokio::test]
async fn a_thaw_takes_effect_only_from_freeze_and_with_the_ledgers_receipt() {
    let deployment = Deployment::up();
    let key = deployment.trust("emergency");
    let sign = |action| orders::sign(&key, &deployment.id, action, Scope::ALL, "").unwrap();
    let freeze = SignedOrder { jwt: sign(Action::Freeze), receipt: None };
    let thaw = sign(Action::Thaw { lifts: orders::id_of(&freeze.jwt) });
    let mut keeper = FreezeClient::new(deployment.channel(None, Service::Freeze));
    keeper.submit(freeze).await.unwrap();

    let ledger = SigningKey::load(&deployment.home.signing_key(Service::Ledger)).unwrap();
    let receipt = |key: &SigningKey, sender, id| {
        key.sign(&deployment.id, &Receipt { sender, id, index: 0, after: 0 }).ok()
    };
    let good = receipt(&ledger, Service::Freeze, orders::id_of(&thaw));
    let deliver = async |from, receipt| {
        let order = SignedOrder { jwt: thaw.clone(), receipt };
        EnforcerClient::new(deployment.channel(from, Service::Release)).deliver(order).await.is_ok()
    };
    let bad = [
        None,
        receipt(&key, Service::Freeze, orders::id_of(&thaw)),
        receipt(&ledger, Service::Egress, orders::id_of(&thaw)),
        receipt(&ledger, Service::Freeze, "another".into()),
    ];
    for receipt in bad {
        assert!(!deliver(Some(Service::Freeze), receipt).await);
    }
    assert!(
        !deliver(None, good.clone()).await && !deliver(Some(Service::Runner), good.clone()).await
    );
    assert!(keeper.submit(SignedOrder { jwt: thaw.clone(), receipt: good.clone() }).await.is_err());
    assert!(deliver(Some(Service::Freeze), good).await);
}

#[tokio::test]
async fn a_door_takes_only_a_token_from_release_with_the_profile_that_it_names() {
    let deployment = Deployment::up();
    let profile = Profile::default().to_json().unwrap();
    let wider = Profile::from_toml("", b"[[egress]]\nhost = 'a.test'").unwrap().to_json().unwrap();
    let open = async |key: &SigningKey, presented: &str| {
        let (jti, run, launched_by, signed_by, freezes) = Default::default();
        let claims = RunToken {
            jti,
            run,
            scope: Scope::local(),
            profile: redoubt_model::digest(&profile),
            launched_by,
            signed_by,
            freezes,
            thawed_through: None,
            revocations: Default::default(),
            expires: None,
            unsandboxed: None,
            monitored: false,
            release: None,
            traceparent: None,
        };
        let open = Open {
            token: key.sign(&deployment.id, &claims).unwrap(),
            profile: presented.into(),
            ..Open::default()
        };
        let mut door =
            EgressClient::new(deployment.channel(Some(Service::Runner), Service::Egress));
        Link::open(open, |frames| door.carry(frames)).await.err().map(|status| status.code())
    };
    let release = SigningKey::load(&deployment.home.signing_key(Service::Release)).unwrap();
    assert_eq!(open(&deployment.trust("owner"), &profile).await, Some(Code::Unauthenticated));
    assert_eq!(open(&release, &wider).await, Some(Code::PermissionDenied));
    assert_eq!(open(&release, &profile).await, None);
}

#[tokio::test]
async fn an_enforcer_cannot_hand_freeze_a_revocation_that_it_would_refuse() {
    let deployment = Deployment::up();
    let (owner, leaver, auditor) =
        (deployment.trust("owner"), deployment.trust("owner"), deployment.trust("auditor"));
    let revocation = |by: &SigningKey, id: String| SignedOrder {
        jwt: orders::sign(by, &deployment.id, Action::Revoke { keys: vec![id] }, Scope::ALL, "")
            .unwrap(),
        receipt: None,
    };
    let mut freeze = FreezeClient::new(deployment.channel(Some(Service::Ledger), Service::Freeze));
    freeze.amend(revocation(&owner, leaver.public().id())).await.unwrap();
    let emergency = SigningKey::load(&deployment.home.emergency_key()).unwrap();
    let mut is_taken = async |by, key: &SigningKey| {
        let (id, instance) = (key.public().id(), "other".to_owned());
        let offered = vec![revocation(by, id.clone())];
        freeze.renew(RenewRequest { instance, offered, ..RenewRequest::default() }).await.unwrap();
        deployment
            .rows(&["people", "list"])
            .iter()
            .any(|row| row["id"] == id && row["revoked"] == true)
    };
    assert!(!is_taken(&leaver, &auditor).await, "a revoked key revoked another");
    assert!(!is_taken(&owner, &emergency).await, "the last emergency key was revoked");
    assert!(is_taken(&owner, &auditor).await);
}
