//! What `quota` and `freeze` make of a request that comes twice, late, or from the monitor.

use redoubt_chassis::{keys::SigningKey, orders};
use redoubt_model::{freeze::Action, identity::Service};
use redoubt_proto::{
    Budget, RenewRequest, ReserveRequest, SettleRequest, SignedOrder, freeze_client::FreezeClient,
    quota_client::QuotaClient, renew_request::Inventory, reserve_request::Line,
    settle_request::Settlement,
};

use crate::deployment::Deployment;

#[tokio::test]
async fn p7_a_hold_is_made_once_and_settled_once_however_its_requests_are_repeated() {
    let deployment = Deployment::up();
    deployment.succeeds(&["quota", "set", "a", "--tokens", "100"]);
    let mut quota = QuotaClient::new(deployment.channel(Some(Service::Egress), Service::Quota));
    let budget =
        Budget { scope: "a".into(), measure: "tokens".into(), per: "total".into(), limit: 100 };
    let line = Line { budget: Some(budget), base: 30, per_million_units: 0 };
    let reserve = ReserveRequest {
        id: "one".into(),
        scope: "a/b".into(),
        lines: vec![line],
        ..Default::default()
    };
    let settlement =
        Settlement { id: "one".into(), used: [("tokens".into(), 7)].into(), is_estimate: false };
    let settle = SettleRequest { settlements: vec![settlement], renew: vec!["never".into()] };
    for (reserves, expected) in
        [(true, [30, 0]), (true, [30, 0]), (false, [0, 7]), (true, [0, 7]), (false, [0, 7])]
    {
        if reserves {
            quota.reserve(reserve.clone()).await.unwrap();
        } else {
            assert_eq!(quota.settle(settle.clone()).await.unwrap().into_inner().gone, ["never"]);
        }
        let row = &deployment.rows(&["quota"])[0];
        assert_eq!([&row["held"], &row["spent"]], expected);
    }
}

#[tokio::test]
async fn the_monitor_cannot_vouch_for_a_freeze_as_an_enforcer_can() {
    let deployment = Deployment::up();
    for (service, is_taken) in
        [(Service::Monitor, false), (Service::Quota, false), (Service::Ledger, true)]
    {
        let jwt = orders::sign(
            &SigningKey::generate().unwrap(),
            &deployment.id,
            Action::Freeze,
            "a".parse().unwrap(),
            "",
        )
        .unwrap();
        let request = RenewRequest {
            instance: "x".into(),
            offered: vec![SignedOrder { jwt, receipt: None }],
            inventory: Some(Inventory::default()),
            ..Default::default()
        };
        let answer = FreezeClient::new(deployment.channel(Some(service), Service::Freeze))
            .renew(request)
            .await;
        assert_eq!(answer.unwrap().into_inner().orders.len(), usize::from(is_taken), "{service}");
    }
}
