//! Migrations and connections, on a real Postgres.

use std::{fs, process::Command, time::Duration};

use redoubt_store::Database;
use sqlx::{AssertSqlSafe, migrate::Migrator};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, UnixStream},
    sync::oneshot,
};

use crate::deployment::{Deployment, REDOUBT, repository};

async fn execute(database: &Database, sql: &str) {
    sqlx::raw_sql(AssertSqlSafe(sql))
        .execute(&mut database.connect().await.unwrap())
        .await
        .unwrap();
}

async fn count(database: &Database, from: &str) -> i64 {
    let query = sqlx::query_scalar(AssertSqlSafe(format!("SELECT count(*) FROM {from}")));
    query.fetch_one(&mut database.connect().await.unwrap()).await.unwrap()
}

#[tokio::test]
async fn d4_five_processes_migrate_an_empty_database_and_each_earlier_one() {
    let (deployment, migrations) = (Deployment::up(), redoubt_store::migrations());
    for applied in 0..migrations.len() {
        let name = format!("from_{applied}");
        execute(&deployment.database(), &format!("CREATE DATABASE {name}")).await;
        let database = Database::at(&deployment.url(&name)).unwrap();
        if applied > 0 {
            Migrator::with_migrations(migrations[..applied].to_vec())
                .run(&mut database.connect().await.unwrap())
                .await
                .unwrap();
            execute(&database, "INSERT INTO ledger.contents VALUES (0, 'salt', 'body')").await;
        }
        let migrate =
            || Command::new(REDOUBT).args(["migrate", &deployment.url(&name)]).spawn().unwrap();
        assert_eq!(
            [(); 5].map(|()| migrate()).map(|mut process| process.wait().unwrap().success()),
            [true; 5]
        );
        assert_eq!(count(&database, "_sqlx_migrations").await, migrations.len() as i64);
        assert_eq!(count(&database, "ledger.contents").await, i64::from(applied > 0));

        execute(&database, "UPDATE _sqlx_migrations SET checksum = 'edited' WHERE version = 1")
            .await;
        assert!(format!("{:#}", database.migrate().await.unwrap_err()).contains("modified"));
    }
}

#[test]
fn d4_no_shipped_migration_is_edited_or_left_out() {
    let line = |it: &sqlx::migrate::Migration| {
        format!(
            "{}  {:04}_{}.sql\n",
            redoubt_model::digest(it.sql.as_str()),
            it.version,
            it.description
        )
    };
    let (folder, migrations) = (repository().join("migrations"), redoubt_store::migrations());
    assert_eq!(
        fs::read_to_string(folder.join("SHA256SUMS")).unwrap(),
        migrations.iter().map(line).collect::<String>()
    );
    assert_eq!(fs::read_dir(&folder).unwrap().count(), migrations.len() + 1);
}

#[tokio::test]
async fn d2_a_begin_that_is_cancelled_leaves_no_transaction_behind() {
    let (deployment, listener) =
        (Deployment::up(), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let direct = deployment.database();
    execute(&direct, "CREATE TABLE marks (n int)").await;
    let relayed = Database::at(&format!(
        "postgres://postgres@{}/postgres?sslmode=disable",
        listener.local_addr().unwrap()
    ))
    .unwrap();
    let ((held, holding), (release, released)) = (oneshot::channel(), oneshot::channel::<()>());
    let socket = deployment.home.postgres().join(".s.PGSQL.5432");
    // Holds back the answer to the first BEGIN until it is told to go on.
    tokio::spawn(async move {
        let mut gate = Some((held, released));
        while let Ok((mut client, _)) = listener.accept().await {
            let mut server = UnixStream::connect(&socket).await.unwrap();
            let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
                (client.split(), server.split());
            let answers = async {
                let mut buffer = [0; 4096];
                while let Ok(length @ 1..) = from_server.read(&mut buffer).await {
                    if let Some((held, released)) =
                        gate.take_if(|_| buffer[..length].windows(5).any(|word| word == b"BEGIN"))
                    {
                        held.send(()).unwrap();
                        released.await.unwrap();
                    }
                    let _ = to_client.write_all(&buffer[..length]).await;
                }
            };
            tokio::select! { _ = tokio::io::copy(&mut from_client, &mut to_server) => {}, () = answers => {} }
        }
    });

    let pool = relayed.pool(1);
    let idle = "pg_stat_activity WHERE state LIKE 'idle in transaction%'";
    let begun = async {
        tokio::time::timeout(Duration::from_secs(60), holding).await.unwrap().unwrap();
        count(&direct, idle).await
    };
    tokio::select! {
        _ = pool.begin() => panic!("the answer was not held back"),
        open = begun => assert_eq!(open, 1),
    }
    release.send(()).unwrap();
    sqlx::query("INSERT INTO marks VALUES (1)").execute(&pool).await.unwrap();
    assert_eq!((count(&direct, "marks").await, count(&direct, idle).await), (1, 0));
}
