//! The RPCs of `quota`.

use std::{collections::BTreeSet, time::Duration};

use redoubt_chassis::access::Caller;
use redoubt_model::{
    budget::{Account, Ask, Balance, Budget, Line, Usage},
    scope::Scope,
};
use redoubt_proto::{
    BooksRequest, BooksResponse, ReserveRequest, ReserveResponse, SettleRequest, SettleResponse,
    books_response::Row, quota_server, settle_request::Settlement,
};
use redoubt_store::Pool;
use tonic::{Request, Response, Status};

use crate::{
    clerk::{Clerk, Task},
    tables,
};

const READ_LIMIT: Duration = Duration::from_secs(10);

pub struct Quota {
    pub clerk: Clerk,
    pub pool: Pool,
}

/// So that no one request can fail the batch that it is in.
fn checked(id: String) -> Result<String, String> {
    Scope::ALL.child(&id).map(|_| id)
}

fn reservation(request: ReserveRequest) -> Result<Task, String> {
    let (id, scope) = (checked(request.id.clone())?, request.scope.parse()?);
    let ask = Ask::try_from(request)?;
    let accounts = BTreeSet::from_iter(
        ask.lines.iter().map(|it| (&it.budget.scope, it.budget.measure, it.budget.per)),
    );
    if accounts.len() < ask.lines.len() || ask.least > ask.most || i64::try_from(ask.most).is_err()
    {
        return Err("name each budget once, and ask for no more than there can be".into());
    }
    Ok(Task::Reserve { id, scope, ask })
}

fn settlement(SettleRequest { settlements, renew }: SettleRequest) -> Result<Task, String> {
    let read = |Settlement { id, used, is_estimate }| {
        let used =
            used.into_iter().map(|(measure, amount): (String, u64)| Ok((measure.parse()?, amount)));
        Ok((checked(id)?, used.collect::<Result<Usage, String>>()?, is_estimate))
    };
    Ok(Task::Settle {
        settlements: settlements.into_iter().map(read).collect::<Result<_, String>>()?,
        renew: renew.into_iter().map(checked).collect::<Result<_, _>>()?,
    })
}

fn row(Account { scope, measure, per, ends }: Account, balance: Balance) -> Row {
    Row {
        budget: Some((&Budget { scope, measure, per, limit: balance.limit }).into()),
        balance: Some(balance.into()),
        resets: ends.map(|it| it.to_string()),
    }
}

#[tonic::async_trait]
impl quota_server::Quota for Quota {
    async fn reserve(
        &self,
        request: Request<ReserveRequest>,
    ) -> Result<Response<ReserveResponse>, Status> {
        let task = reservation(request.into_inner()).map_err(Status::invalid_argument)?;
        Ok(Response::new(self.clerk.ask(task).await?.0))
    }

    async fn settle(
        &self,
        request: Request<SettleRequest>,
    ) -> Result<Response<SettleResponse>, Status> {
        let task = settlement(request.into_inner()).map_err(Status::invalid_argument)?;
        Ok(Response::new(self.clerk.ask(task).await?.1))
    }

    async fn books(
        &self,
        request: Request<BooksRequest>,
    ) -> Result<Response<BooksResponse>, Status> {
        let (own, BooksRequest { budgets, scope, run }) =
            (Caller::of(&request)?.person.scopes, request.into_inner());
        let scope: Scope = scope.parse().map_err(Status::invalid_argument)?;
        let mut budgets = budgets
            .into_iter()
            .map(Budget::try_from)
            .collect::<Result<Vec<_>, _>>()
            .map_err(Status::invalid_argument)?;
        // Whoever works below a budget may see how much of it is left.
        budgets.retain(|it| own.iter().any(|own| own.covers(&it.scope) || it.scope.covers(own)));
        let read = async {
            let mut db = self.pool.begin().await?;
            let now = tables::now(&mut db).await?;
            let accounts = Vec::from_iter(
                budgets.into_iter().map(|it| (it.limit, Line::counting(it).account(now))),
            );
            let books =
                tables::accounts(&mut db, &accounts.iter().map(|it| it.1.clone()).collect())
                    .await?
                    .0;
            let of_runs =
                tables::accounts_of_runs(&mut db, [&own, &[scope]], run.as_deref()).await?;
            let with_balance = |(limit, account): (u64, Account)| {
                let balance = Balance { limit, ..books.get(&account).copied().unwrap_or_default() };
                row(account, balance)
            };
            anyhow::Ok(BooksResponse {
                budgets: accounts.into_iter().map(with_balance).collect(),
                runs: of_runs.into_iter().map(|(account, balance)| row(account, balance)).collect(),
            })
        };
        let read =
            tokio::time::timeout(READ_LIMIT, read).await.unwrap_or_else(|late| Err(late.into()));
        read.map(Response::new).map_err(|error| {
            Status::unavailable(format!("the books cannot be read ({error}); see `redoubt status`"))
        })
    }
}
