//! The RPCs of approvals, and a person's decision on one.

use futures::FutureExt;
use redoubt_chassis::{
    access::{self, Caller},
    approval::{clip_note, crossing_digest},
};
use redoubt_model::{identity::Role, policy::rule, record::Record};
use redoubt_proto::{
    Approval, AskRequest, DecideRequest, Done, ListApprovalsRequest, RunApproval, approvals_server,
};
use sqlx::AssertSqlSafe;
use tonic::{Request, Response, Status};

use crate::{
    admission::Release,
    approvals::{COLUMNS, Stored},
    database::{Answer, Rows, bounded, one_by_one},
};

fn unknown() -> Status {
    Status::not_found("no approval has that id; `redoubt approvals list` shows them")
}

impl Release {
    async fn own_approval(&self, request: &RunApproval) -> Result<Stored, Status> {
        let (run, id) = (self.run_of(&request.token)?.run, request.id.replace('\0', ""));
        self.approvals_where("id = $1 AND run = $2", &[&id, &run]).await?.pop().ok_or_else(unknown)
    }

    fn check_approver(&self, caller: &Caller, it: &Stored, approve: bool) -> Result<(), Status> {
        caller.require(&self.node, Role::Approver, &it.run.scope)?;
        let (name, Approval { id, state, decided_by, .. }) = (&caller.person.name, &it.approval);
        if approve && it.approval.other_approver && *name == it.run.launched_by {
            let reason =
                format!("{name} launched this run, and its profile requires another approver");
            return Err(access::refuse(
                &self.node,
                "Approvals/Decide",
                name,
                &it.run.scope,
                Status::permission_denied(reason),
            ));
        }
        // What has been approved and not used can still be denied.
        if state == "pending" || !approve && it.is_open() {
            return Ok(());
        }
        let by = decided_by.as_ref().map(|by| format!(" (decided by {by})")).unwrap_or_default();
        Err(Status::failed_precondition(format!("{id} is {state}{by}, so this changes nothing")))
    }
}

#[tonic::async_trait]
impl approvals_server::Approvals for Release {
    type ListStream = Rows<Approval>;

    async fn ask(&self, request: Request<AskRequest>) -> Answer<Approval> {
        self.ask_for(request.get_ref()).await.map(Response::new)
    }

    async fn cancel(&self, request: Request<RunApproval>) -> Answer<Done> {
        let it = self.own_approval(request.get_ref()).await?;
        self.close_approval(&it, if it.is_open() { "cancelled" } else { &it.approval.state })
            .await?;
        Ok(Response::new(Done {}))
    }

    async fn peek(&self, request: Request<RunApproval>) -> Answer<Approval> {
        Ok(Response::new(self.own_approval(request.get_ref()).await?.approval))
    }

    async fn list(&self, request: Request<ListApprovalsRequest>) -> Answer<Self::ListStream> {
        let (person, asked) = (Caller::of(&request)?.person, request.into_inner());
        let condition = "$1 IN ('', id) AND $2 IN ('', run) AND $3 IN ('', state)
            AND EXISTS (SELECT FROM jsonb_array_elements_text($4::jsonb) own WHERE starts_with(claims::jsonb->>'scope' || '/', own))
            ORDER BY state = 'pending' DESC, created DESC LIMIT 1000";
        let starts = person
            .scopes
            .iter()
            .map(|it| it.segments().iter().map(|part| format!("{part}/")).collect::<String>());
        let (id, run, starts) = (
            asked.id().replace('\0', " "),
            asked.run().replace('\0', " "),
            serde_json::json!(Vec::from_iter(starts)).to_string(),
        );
        let found = self
            .approvals_where(
                condition,
                &[&id, &run, if asked.pending { "pending" } else { "" }, &starts],
            )
            .await?;
        let is_wanted = |it: &Stored| {
            person.sees(&it.run.scope)
                && !asked.known.contains(&it.approval.id)
                && (!asked.pending || it.approval.state == "pending")
        };
        let found: Vec<Approval> =
            found.into_iter().rev().filter(is_wanted).map(|it| it.approval).collect();
        let (ids, pool) = (found.iter().map(|it| it.id.clone()).collect(), self.pool.clone());
        let with_args = move |id: String| {
            let (pool, approval) = (pool.clone(), found.iter().find(|it| it.id == id).cloned());
            async move {
                let select = sqlx::query_scalar("SELECT args FROM release.approvals WHERE id = $1");
                let args: Option<String> = bounded(select.bind(id).fetch_optional(&pool)).await?;
                Ok(approval.zip(args).map(|(it, args)| {
                    // Nobody is asked to judge what is not the crossing.
                    let is_altered = it.state == "pending"
                        && crossing_digest(&it.kind, &it.target, &args) != it.digest;
                    let state = if is_altered { "void".into() } else { it.state };
                    Approval {
                        args,
                        state,
                        signature: String::new(),
                        signed: Default::default(),
                        ..it
                    }
                }))
            }
            .boxed()
        };
        Ok(Response::new(one_by_one(ids, with_args)))
    }

    async fn decide(&self, request: Request<DecideRequest>) -> Answer<Approval> {
        let (caller, DecideRequest { id, approve, note, run, digest }) =
            (Caller::of(&request)?, request.into_inner());
        let note = clip_note(&note);
        self.adopt_rows().await?;
        // The row stays locked while the decision is recorded, so only one decision is.
        let mut change = bounded(self.pool.begin()).await?;
        let select = sqlx::query(AssertSqlSafe(format!(
            "SELECT {COLUMNS} FROM release.approvals WHERE id = $1 FOR UPDATE"
        )));
        let row = bounded(select.bind(id.replace('\0', "")).fetch_optional(&mut *change)).await?;
        let it = self.read_approval(&row.ok_or_else(unknown)?)?;
        self.check_approver(&caller, &it, approve)?;
        if approve && (&run, &digest) != (&it.approval.run, &it.approval.digest) {
            return Err(Status::failed_precondition(
                "an approval must name the `run` and the `digest` of what was asked for, and these are not they",
            ));
        }
        let (name, state) = (caller.person.name, if approve { "approved" } else { "denied" });
        let store = async {
            let update = sqlx::query(
                "UPDATE release.approvals SET state = $2, decided_by = $3, note = $4, signature = $5, signed = $6 WHERE id = $1",
            );
            bounded(
                update
                    .bind(&it.approval.id)
                    .bind(state)
                    .bind(&name)
                    .bind(&note)
                    .bind(&caller.jwt)
                    .bind(&*caller.message)
                    .execute(&mut *change),
            )
            .await?;
            bounded(change.commit()).await
        };
        let record = self.approval_record(&it).by(&name, &it.run.scope).with("state", state);
        if approve {
            let record =
                Record { approved_by: Some(name.clone()), ..record.allowed_as(Role::Approver) };
            self.on_the_record(record.with("note", &*note), store).await?;
        } else {
            store.await?;
            self.seals.spend(crate::seals::Once::Approval(&it.approval.id), "");
            self.keep_and_settle(record.denied(rule::APPROVAL_DENIED, &note)).await;
        }
        Ok(Response::new(Approval {
            state: state.into(),
            decided_by: Some(name),
            note,
            ..it.approval
        }))
    }
}
