//! What the handlers that use Postgres share.

use std::time::Duration;

use futures::{StreamExt, stream::BoxStream};
use redoubt_model::{record::Record, scope::Scope, token::RunToken};
use tonic::{Response, Status};

use crate::admission::Release;

const QUERY_LIMIT: Duration = Duration::from_secs(3);

pub type Answer<T> = Result<Response<T>, Status>;
pub type Rows<T> = BoxStream<'static, Result<T, Status>>;

pub async fn bounded<T>(query: impl Future<Output = sqlx::Result<T>>) -> Result<T, Status> {
    match tokio::time::timeout(QUERY_LIMIT, query).await {
        Ok(Ok(answer)) => Ok(answer),
        Ok(Err(error)) => {
            Err(Status::unavailable(format!("Postgres failed: {error}; see `redoubt status`")))
        }
        Err(_) => Err(Status::unavailable("Postgres does not answer; see `redoubt status`")),
    }
}

/// Fetches rows as they are sent, since each can be large. One that has gone is left out.
pub fn one_by_one<T: Send + 'static, F>(
    ids: Vec<String>,
    fetch: impl Fn(String) -> F + Send + 'static,
) -> Rows<T>
where
    F: Future<Output = Result<Option<T>, Status>> + Send + 'static,
{
    futures::stream::iter(ids).then(fetch).filter_map(|row| async { row.transpose() }).boxed()
}

pub fn stored_scope(text: &str) -> Result<Scope, Status> {
    text.parse().map_err(Status::data_loss)
}

/// Text that may hold a NUL is stored as a JSON string.
pub fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

pub fn unquoted(json: &str) -> String {
    serde_json::from_str(json).unwrap_or_default()
}

impl Release {
    pub fn run_of(&self, token: &str) -> Result<RunToken, Status> {
        let claims = self.node.trust.run_token(token);
        claims.map_err(|error| Status::invalid_argument(error.to_string()))
    }

    /// For what has happened already, so that its author finds the record at once.
    pub async fn keep_and_settle(&self, record: Record) {
        self.node.recorder.settle(self.node.recorder.keep(record), Duration::from_secs(1)).await;
    }

    /// Commits the record, makes the change, and records whether that was done.
    pub async fn on_the_record<T>(
        &self,
        record: Record,
        change: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Status> {
        let (recorder, record) = (&self.node.recorder, record.opening());
        let mut outcome = Pending(self, record.clone(), redoubt_model::record::NOT_STARTED);
        recorder.commit(record).await.map_err(|error| {
            Status::unavailable(format!(
                "this must be in the ledger first: {error}; see `redoubt status`"
            ))
        })?;
        outcome.2 = "unknown";
        let changed = change.await?;
        outcome.2 = "completed";
        Ok(changed)
    }
}

/// Records an outcome as it is dropped, as it is when the caller hangs up.
struct Pending<'a>(&'a Release, Record, &'static str);

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        self.0.node.recorder.keep(self.1.outcome(jiff::Timestamp::now(), self.2));
    }
}
