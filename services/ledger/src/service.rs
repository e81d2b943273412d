//! The ledger's RPCs.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use jiff::Timestamp;
use redoubt_chassis::{
    Node,
    access::{Caller, calling_service},
    keys::SigningKey,
    orders::Receipt,
    telemetry::SpanKind,
};
use redoubt_model::{
    identity::{Role, Service},
    record::{Record, kind},
    scope::Scope,
    text::clip,
};
use redoubt_proto::{
    AcceptRestoreRequest, AcceptRestoreResponse, AppendRequest, AppendResponse, Appended,
    EraseRequest, EraseResponse, ExportRequest, ExportResponse, QueryRequest, ReceiptRequest,
    ReceiptResponse, RecoverRequest, RecoverResponse, Row, SinceRequest, SinceResponse, appended,
    export_response::{Head, Item},
    ledger_server,
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use crate::{
    history::KeptCheckpoint,
    leaf::Leaf,
    reader::{Reader, Selection},
    writer::Writer,
};

const MAX_RECORDS_PER_REQUEST: usize = 1024;
const MAX_EARLIER: usize = 32;

pub struct Ledger {
    pub node: Arc<Node>,
    pub key: Arc<SigningKey>,
    pub writer: Writer,
    pub reader: Reader,
    pub kept: Arc<KeptCheckpoint>,
    pub witnesses: crate::witnesses::Witnesses,
}

type Rows<T> = ReceiverStream<Result<T, Status>>;

impl Ledger {
    /// No further than the caller's own scopes.
    fn select(&self, caller: Caller, query: QueryRequest) -> Result<Selection, Status> {
        let asked: Option<Scope> =
            query.scope.as_deref().map(str::parse).transpose().map_err(Status::invalid_argument)?;
        if let Some(asked) =
            asked.as_ref().filter(|asked| !caller.person.scopes.iter().any(|own| asked.covers(own)))
        {
            caller.require(&self.node, Role::Auditor, asked)?;
        }
        Ok(Selection {
            query,
            within: vec![caller.person.scopes, vec![asked.unwrap_or(Scope::ALL)]],
            ..Selection::default()
        })
    }

    fn stream<T: Send + 'static>(
        &self,
        first: Option<T>,
        selection: Selection,
        last: i64,
        wrap: fn(Row) -> T,
    ) -> Response<Rows<T>> {
        let ((to, rows), reader) = (mpsc::channel(8), self.reader.clone());
        tokio::spawn(async move {
            if let Some(first) = first {
                let _ = to.send(Ok(first)).await;
            }
            if let Err(status) = reader.send(&selection, last, &to, wrap).await {
                let _ = to.send(Err(status)).await;
            }
        });
        Response::new(ReceiverStream::new(rows))
    }
}

#[tonic::async_trait]
impl ledger_server::Ledger for Ledger {
    type QueryStream = Rows<Row>;
    type ExportStream = Rows<ExportResponse>;

    async fn append(
        &self,
        request: Request<AppendRequest>,
    ) -> Result<Response<AppendResponse>, Status> {
        let (sender, records) = (calling_service(&request)?, request.into_inner().records);
        if records.len() > MAX_RECORDS_PER_REQUEST {
            return Err(Status::invalid_argument(format!(
                "send at most {MAX_RECORDS_PER_REQUEST} records at once"
            )));
        }
        let is_its_own = |it: &Record| {
            sender != Service::Interlock
                || kind::OF_A_DEVICE.contains(&&*it.kind) && !it.opens && it.of.is_none()
        };
        let read = |sent| {
            Some(Record::try_from(sent)?)
                .filter(is_its_own)
                .ok_or_else(|| "a device may not send such a record".to_owned())
        };
        let records: Vec<Result<Record, String>> = records.into_iter().map(read).collect();
        let span = |parent| {
            let mut span = self.node.traces.span("ledger append", SpanKind::Server, Some(parent));
            span.set("db.system.name", "postgresql");
            span
        };
        let mut spans: Vec<_> =
            records.iter().flatten().filter_map(Record::traceparent).map(span).collect();
        let results = self.writer.append(sender, records).await;
        let results =
            results.inspect_err(|_| spans.iter_mut().for_each(|it| it.fail("unavailable")))?;
        let appended = |result: Result<u64, String>| Appended {
            result: Some(result.map_or_else(appended::Result::Rejected, appended::Result::Index)),
        };
        Ok(Response::new(AppendResponse { results: results.into_iter().map(appended).collect() }))
    }

    async fn receipt(
        &self,
        request: Request<ReceiptRequest>,
    ) -> Result<Response<ReceiptResponse>, Status> {
        let (sender, ReceiptRequest { id, after }) =
            (calling_service(&request)?, request.into_inner());
        let index = self
            .reader
            .index_of(sender, &id)
            .await?
            .ok_or_else(|| Status::not_found("there is no such record"))?;
        let receipt = self
            .key
            .sign(&self.node.trust.deployment, &Receipt { sender, id, index: index as u64, after });
        Ok(Response::new(ReceiptResponse {
            receipt: receipt.map_err(|error| Status::internal(error.to_string()))?,
        }))
    }

    async fn recover(
        &self,
        request: Request<RecoverRequest>,
    ) -> Result<Response<RecoverResponse>, Status> {
        let sender = calling_service(&request)?;
        let size = self.reader.pin().await?.1.saturating_add(1).max(0).unsigned_abs();
        let (mut after, mut unknown) = (i64::try_from(request.get_ref().first).unwrap_or(0) - 1, 0);
        loop {
            let unclosed = self.reader.unclosed(sender, request.get_ref(), after).await?;
            let Some((last, _)) = unclosed.last() else {
                return Ok(Response::new(RecoverResponse { unknown, size }));
            };
            after = *last;
            let openings = unclosed.iter().filter_map(|(_, bytes)| Leaf::parse(bytes).ok());
            let outcome = |leaf: Leaf| {
                Ok(leaf
                    .record
                    .outcome(Timestamp::now(), "unknown")
                    .with("error", format!("{sender} ended before it recorded an outcome")))
            };
            unknown +=
                self.writer.append(sender, openings.map(outcome).collect()).await?.len() as u64;
        }
    }

    async fn accept_restore(
        &self,
        request: Request<AcceptRestoreRequest>,
    ) -> Result<Response<AcceptRestoreResponse>, Status> {
        let (caller, reason) = (Caller::of(&request)?, request.into_inner().reason);
        caller.require(&self.node, Role::Owner, &Scope::ALL)?;
        if !self.kept.refusing.load(Relaxed) {
            return Ok(Response::new(AcceptRestoreResponse::default()));
        }
        let abandoned = self.kept.get();
        let signed_records = abandoned.as_ref().map(|checkpoint| checkpoint.size);
        let record = (self.node.recorder.record(kind::RESTORE, "ledger"))
            .by(&caller.person.name, &Scope::ALL)
            .allowed_as(Role::Owner)
            .with("reason", clip(&reason, 1000))
            .with("signed_records", signed_records)
            .with("abandoned_checkpoint", abandoned.map(|checkpoint| checkpoint.note));
        *self.kept.decision.lock() = Some(record.clone());
        // Apart from the call, so that a decision which fails is withdrawn even if its caller left.
        let (writer, kept) = (self.writer.clone(), self.kept.clone());
        let stored = tokio::spawn(async move {
            let stored = writer.append(Service::Ledger, vec![Ok(record)]).await;
            kept.decision.lock().take();
            stored
        });
        let index = stored.await.map_err(|error| Status::internal(error.to_string()))??.pop();
        Ok(Response::new(AcceptRestoreResponse {
            index: index.and_then(Result::ok),
            signed_records,
        }))
    }

    async fn query(
        &self,
        request: Request<QueryRequest>,
    ) -> Result<Response<Self::QueryStream>, Status> {
        let (mut selection, last) =
            (self.select(Caller::of(&request)?, request.into_inner())?, self.reader.pin().await?.1);
        self.reader.narrow(&mut selection, last).await?;
        Ok(self.stream(None, selection, last, |row| row))
    }

    async fn erase(
        &self,
        request: Request<EraseRequest>,
    ) -> Result<Response<EraseResponse>, Status> {
        let (caller, EraseRequest { query, reason, dry_run }) =
            (Caller::of(&request)?, request.into_inner());
        let query = query.unwrap_or_default();
        let scope: Scope =
            query.scope.as_deref().unwrap_or_default().parse().map_err(Status::invalid_argument)?;
        caller.require(&self.node, Role::Owner, &scope)?;
        let selection =
            Selection { query, within: vec![vec![scope.clone()]], ..Selection::default() };
        let record = || {
            self.node
                .recorder
                .record(kind::ERASURE, "content")
                .by(&caller.person.name, &scope)
                .allowed_as(Role::Owner)
                .with("reason", clip(&reason, 1000))
        };
        let erased = if dry_run {
            self.count_erasable(&selection).await?
        } else {
            self.erase_all(selection, record).await?
        };
        Ok(Response::new(EraseResponse { erased }))
    }

    async fn since(
        &self,
        request: Request<SinceRequest>,
    ) -> Result<Response<SinceResponse>, Status> {
        self.reader.since(request.into_inner()).await.map(Response::new)
    }

    async fn export(
        &self,
        request: Request<ExportRequest>,
    ) -> Result<Response<Self::ExportStream>, Status> {
        let (caller, ExportRequest { query, mut earlier }) =
            (Caller::of(&request)?, request.into_inner());
        let selection = match query {
            Some(query) => {
                Some(self.select(caller, QueryRequest { follow: false, latest: None, ..query })?)
            }
            None => caller.require(&self.node, Role::Auditor, &Scope::ALL).map(|()| None)?,
        };
        let (first, last) = self.reader.pin().await?;
        let cosigned = self.cosigned_to(first.size).await;
        if let Some(selection) = selection {
            earlier.truncate(MAX_EARLIER);
            let ((to, items), reader, key) =
                (mpsc::channel(8), self.reader.clone(), self.key.clone());
            tokio::spawn(async move {
                if let Err(status) = reader
                    .send_excerpt(
                        (selection, last),
                        (Head { cosigned, ..first }, earlier),
                        key,
                        &to,
                    )
                    .await
                {
                    let _ = to.send(Err(status)).await;
                }
            });
            return Ok(Response::new(ReceiverStream::new(items)));
        }
        // Again, so that no cosigned checkpoint is ahead of it.
        let (mut head, mut last) = self.reader.pin().await?;
        // If they have all that there was, it ends where they do, so that none of it is unwitnessed.
        let reach = cosigned.iter().filter_map(|it| Some(self.kept.key.open(it).ok()?.size)).max();
        if let Some(size) = reach.filter(|it| (first.size..head.size).contains(it)) {
            (head, last) = (Head { size, ..first }, size as i64 - 1);
        }
        let has_erasures = crate::reader::bounded(
            sqlx::query_scalar("SELECT EXISTS (SELECT FROM ledger.erasures)")
                .fetch_one(&self.reader.pool),
        )
        .await?;
        let head = Head { cosigned, has_erasures, ..head };
        let head = ExportResponse { item: Some(Item::Head(head)) };
        Ok(self.stream(
            Some(head),
            Selection { is_whole: true, ..Selection::default() },
            last,
            |row| ExportResponse { item: Some(Item::Row(row)) },
        ))
    }
}
