//! Appending to the real ledger, with records that no door would send.

use std::{process::Stdio, time::Duration};

use futures::future::join_all;
use redoubt_chassis::{files, home::Home, net, tls, trust};
use redoubt_model::identity::Service;
use redoubt_proto::{AppendRequest, Record, appended, ledger_client::LedgerClient};
use rustix::process::{Pid, Signal, kill_process, test_kill_process};

use crate::deployment::{Deployment, FIRST, REDOUBT};

fn record(id: &str) -> Record {
    let [time, kind, scope, detail] =
        ["2026-01-02T03:04:05.123456789Z", "tool", "a", "{}"].map(String::from);
    Record { id: id.into(), time, kind, scope, detail, ..Record::default() }
}

/// Gives the indexes from `FIRST`.
async fn append(deployment: &Deployment, from: Service, records: Vec<Record>) -> Vec<Option<u64>> {
    let mut ledger = LedgerClient::new(deployment.channel(Some(from), Service::Ledger));
    let index = |appended: redoubt_proto::Appended| match appended.result.unwrap() {
        appended::Result::Index(index) => Some(index - FIRST),
        appended::Result::Rejected(_) => None,
    };
    ledger
        .append(AppendRequest { records })
        .await
        .unwrap()
        .into_inner()
        .results
        .into_iter()
        .map(index)
        .collect()
}

#[tokio::test]
async fn a1_a2_awkward_values_verify_after_a_dump_and_a_restore() {
    let deployment = Deployment::up();
    let awkward = r#"{"z": 1e2, "a": -0.0, "n": 9007199254740993, "é": "日本\u0000🙂"}"#;
    let odd = Record {
        detail: awkward.into(),
        content: Some(awkward.into()),
        target: "nul\0".into(),
        ..record("odd")
    };
    assert_eq!(append(&deployment, Service::Gateway, vec![odd]).await, [Some(0)]);
    let before = deployment.succeeds(&["audit", "export"]);

    let url = deployment.url("postgres");
    let dump = deployment.postgres_program("pg_dump").args(["--clean", &url]).output().unwrap();
    let mut restore = deployment.postgres_program("psql");
    let mut restore = restore
        .args(["-Xq1", "-v", "ON_ERROR_STOP=1", &url])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    std::io::Write::write_all(&mut restore.stdin.take().unwrap(), &dump.stdout).unwrap();
    assert!(dump.status.success() && restore.wait().unwrap().success());

    assert_eq!(deployment.rows(&["audit", "verify"])[0]["records"], FIRST + 1);
    assert_eq!(deployment.succeeds(&["audit", "export"]), before);
    let row = &deployment.rows(&["audit", "log"])[FIRST as usize];
    assert_eq!(
        (&row["time"], &row["detail"]["n"]),
        (&record("").time.into(), &9_007_199_254_740_993_u64.into())
    );
    assert_eq!(append(&deployment, Service::Gateway, vec![record("after")]).await, [Some(1)]);
}

#[tokio::test]
async fn a_resent_record_is_stored_once_and_a_bad_one_costs_only_itself() {
    let deployment = Deployment::up();
    let batch = vec![
        record("one"),
        Record { detail: format!(r#"{{"a": "{}"}}"#, "x".repeat(70_000)), ..record("huge") },
        Record { time: "yesterday".into(), ..record("undated") },
        Record { of: Some("never".into()), ..record("orphan") },
        record("one"),
        Record { of: Some("one".into()), ..record("two") },
    ];
    for _ in 0..2 {
        assert_eq!(
            append(&deployment, Service::Egress, batch.clone()).await,
            [Some(0), None, None, None, Some(0), Some(1)]
        );
    }
    // Ids are the sender's own, so no service can suppress another's record by using its id first.
    assert_eq!(append(&deployment, Service::Freeze, vec![record("one")]).await, [Some(2)]);
    let senders: Vec<_> = deployment
        .rows(&["audit", "log"])
        .iter()
        .skip(FIRST as usize)
        .map(|row| row["sender"].clone())
        .collect();
    assert_eq!(senders, ["egress", "egress", "freeze"]);
}

#[tokio::test]
async fn p2_a_commit_that_was_given_up_cannot_land_after_its_outcome_was_turned_away() {
    let deployment = Deployment::up();
    let send = |record| append(&deployment, Service::Egress, vec![record]);
    let database = deployment.database();
    let mut db = database.connect().await.unwrap();
    // The first is stored by a whole transaction, and the second by the one statement.
    send(record("first")).await;
    send(record("second")).await;
    let writer = "SELECT pid FROM pg_stat_activity WHERE query LIKE 'WITH head AS%'";
    let backend: i32 = sqlx::query_scalar(writer).fetch_one(&mut db).await.unwrap();
    // So that the next thing sent on that connection is a commit, and not a check that it lives.
    send(record("third")).await;
    let process = Pid::from_raw(backend).unwrap();
    kill_process(process, Signal::STOP).unwrap();
    let _ = tokio::time::timeout(Duration::from_secs(1), send(record("late"))).await;
    let outcome = send(Record { of: Some("late".into()), ..record("outcome") }).await;
    kill_process(process, Signal::CONT).unwrap();
    let gone = async {
        while test_kill_process(process).is_ok() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), gone).await.unwrap();
    let rows = deployment.rows(&["audit", "log"]);
    assert_eq!(rows.iter().any(|row| row["id"] == "late"), outcome[0].is_some());
}

#[tokio::test]
async fn requests_that_queue_behind_a_commit_share_the_next_one() {
    let deployment = Deployment::up();
    let ledger = LedgerClient::new(deployment.channel(Some(Service::Egress), Service::Ledger));
    let send = async |id: u32| {
        ledger
            .clone()
            .append(AppendRequest { records: vec![record(&id.to_string())] })
            .await
            .unwrap()
    };
    join_all((0..200).map(send)).await;
    let database = deployment.database();
    let sql = "SELECT count(*), max(index) - $1, count(DISTINCT xmin::text), count(checkpoint) FROM ledger.records WHERE index >= $1";
    let (records, last, commits, checkpoints): (i64, i64, i64, i64) = sqlx::query_as(sql)
        .bind(FIRST as i64)
        .fetch_one(&mut database.connect().await.unwrap())
        .await
        .unwrap();
    assert_eq!((records, last, checkpoints), (200, 199, commits));
    assert!(commits < records);
    deployment.succeeds(&["audit", "verify"]);
}

#[tokio::test]
async fn a4_sixteen_writers_through_two_ledgers_make_one_history_with_no_gap() {
    let (deployment, folder) = (Deployment::up(), tempfile::tempdir().unwrap());
    let second = Home::at(folder.path()).unwrap();
    for (name, text) in trust::public_files(&deployment.home).unwrap() {
        files::replace(&second.trust().join(name), text).unwrap();
    }
    std::os::unix::fs::symlink(deployment.home.keys(), second.keys()).unwrap();
    files::make_private_dir(&second.state("")).unwrap();
    std::os::unix::fs::symlink(deployment.home.state("trust"), second.state("trust")).unwrap();
    let url = deployment.url("postgres").replace("user=postgres", "user=redoubt_ledger");
    files::replace(&second.config(), format!("database.ledger = '{url}'")).unwrap();
    let mut serve = tokio::process::Command::new(REDOUBT);
    serve.args(["serve", "ledger"]).env("REDOUBT_HOME", second.path()).stderr(Stdio::null());
    let _second = serve.kill_on_drop(true).spawn().unwrap();
    let config = tls::client_config(&deployment.home, Some(Service::Egress)).unwrap();
    let ledgers =
        [deployment.address(Service::Ledger), net::Address::Unix(second.run().join("ledger.sock"))]
            .map(|at| {
                LedgerClient::new(net::channel(
                    config.clone(),
                    Default::default(),
                    Service::Ledger,
                    at,
                ))
            });

    let write = async |writer: usize| {
        let (mut ledger, mut indexes) = (ledgers[writer % 2].clone(), Vec::new());
        while indexes.len() < 25 {
            let records = vec![record(&format!("{writer}-{}", indexes.len()))];
            match ledger
                .append(AppendRequest { records })
                .await
                .map(|it| it.into_inner().results.remove(0).result)
            {
                Ok(Some(appended::Result::Index(index))) => indexes.push(index - FIRST),
                // The second has yet to start.
                Err(_) if indexes.is_empty() => tokio::time::sleep(Duration::from_millis(20)).await,
                other => panic!("{other:?}"),
            }
        }
        indexes
    };
    let written =
        tokio::time::timeout(Duration::from_secs(120), join_all((0..16).map(write))).await;
    let mut indexes = written.unwrap().concat();
    indexes.sort();
    assert_eq!(indexes, Vec::from_iter(0..400));
    assert_eq!(deployment.rows(&["audit", "verify"])[0]["records"], FIRST + 400);
}

#[tokio::test]
async fn a_device_can_record_only_what_a_device_does() {
    let deployment = Deployment::up();
    deployment.certify_interlock();
    let records = || vec![record("call"), Record { kind: "device".into(), ..record("reading") }];
    assert_eq!(append(&deployment, Service::Interlock, records()).await, [None, Some(0)]);
    assert_eq!(append(&deployment, Service::Gateway, records()).await, [Some(1), Some(2)]);
}
