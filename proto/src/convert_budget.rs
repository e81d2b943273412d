//! Between `quota`'s wire types and the model's.

use redoubt_model::budget;

use crate::{Balance, Budget, ReserveRequest, reserve_request::Line, reserve_response::Refusal};

impl From<&budget::Budget> for Budget {
    fn from(it: &budget::Budget) -> Self {
        Self {
            scope: it.scope.to_string(),
            measure: it.measure.to_string(),
            per: it.per.to_string(),
            limit: it.limit,
        }
    }
}

impl TryFrom<Budget> for budget::Budget {
    type Error = String;

    fn try_from(it: Budget) -> Result<Self, String> {
        let limit = i64::try_from(it.limit).map_err(|_| "the limit is too large")?.unsigned_abs();
        Ok(Self {
            scope: it.scope.parse()?,
            measure: it.measure.parse()?,
            per: it.per.parse()?,
            limit,
        })
    }
}

impl From<budget::Balance> for Balance {
    fn from(budget::Balance { held, spent, estimated, peak, .. }: budget::Balance) -> Self {
        Self { held, spent, estimated, peak }
    }
}

impl From<&budget::Ask> for ReserveRequest {
    fn from(ask: &budget::Ask) -> Self {
        let line = |it: &budget::Line| Line {
            budget: Some((&it.budget).into()),
            base: it.base,
            per_million_units: it.per_million_units,
        };
        let budget::Ask { least, enough, most, is_block, regardless, .. } = *ask;
        Self {
            lines: ask.lines.iter().map(line).collect(),
            least,
            enough,
            most,
            is_block,
            regardless,
            ..Self::default()
        }
    }
}

impl TryFrom<ReserveRequest> for budget::Ask {
    type Error = String;

    fn try_from(request: ReserveRequest) -> Result<Self, String> {
        let line = |Line { budget, base, per_million_units }| {
            Ok(budget::Line {
                budget: budget.unwrap_or_default().try_into()?,
                base,
                per_million_units,
            })
        };
        let ReserveRequest { lines, least, enough, most, is_block, regardless, .. } = request;
        Ok(Self {
            lines: lines.into_iter().map(line).collect::<Result<_, String>>()?,
            least,
            enough,
            most,
            is_block,
            regardless,
        })
    }
}

impl From<budget::Refusal> for Refusal {
    fn from(
        budget::Refusal { budget, balance, needed, is_busy, resets_in_ms }: budget::Refusal,
    ) -> Self {
        Self {
            budget: Some((&budget).into()),
            balance: Some(balance.into()),
            needed,
            is_busy,
            resets_in_ms,
        }
    }
}

impl TryFrom<Refusal> for budget::Refusal {
    type Error = String;

    fn try_from(
        Refusal { budget, balance, needed, is_busy, resets_in_ms }: Refusal,
    ) -> Result<Self, String> {
        let budget: budget::Budget = budget.unwrap_or_default().try_into()?;
        let Balance { held, spent, estimated, peak } = balance.unwrap_or_default();
        let balance = budget::Balance { limit: budget.limit, held, spent, estimated, peak };
        Ok(Self { budget, balance, needed, is_busy, resets_in_ms })
    }
}
