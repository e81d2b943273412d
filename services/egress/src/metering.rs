//! A call to a model: read whole, capped to what the budgets can pay for, and charged by its reply.

use bytes::Bytes;
use http::{HeaderValue, Request, StatusCode, header, response::Parts};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Body as _;
use redoubt_gate::{Caller, Charge, Permit, Tab};
use redoubt_model::{
    budget::{Ask, Line, Measure},
    host::Host,
    meter::{Call, Endpoint, Errand, Meter, Price, Reader, Tokens},
    policy::{Advice, Denial, egress::Seen, rule},
    text::clip,
};
use serde_json::json;
use tokio::sync::OwnedSemaphorePermit;

use crate::{
    answers::{Body, whole},
    destination::malformed,
};

const MAX_BODY_BYTES: usize = 32 << 20;
/// A call waits for other holds to settle before it takes a cap lower than this because of them.
const ENOUGH_OUTPUT: u64 = 4096;

pub struct Metered {
    call: Call,
    price: Option<Price>,
    /// The most that it can be billed for.
    worst: Tokens,
    cap: Option<u64>,
    reader: Option<Reader>,
}

/// A body keeps its share of the run's room until it has been sent.
struct Buffered {
    bytes: Bytes,
    _room: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Buffered {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

fn unpriced(reason: String) -> Denial {
    Denial::new(rule::UNPRICED, Advice::GiveUp, reason)
}

async fn read(caller: &Caller, request: &mut Request<Body>) -> Result<Buffered, Denial> {
    let most = request
        .body()
        .size_hint()
        .upper()
        .map_or(MAX_BODY_BYTES, |it| MAX_BODY_BYTES.min(it as usize));
    let mut room = caller
        .bodies
        .clone()
        .acquire_many_owned(most as u32)
        .await
        .map_err(|error| malformed(error.to_string()))?;
    let body = Limited::new(std::mem::take(request.body_mut()), most).collect().await;
    let bytes = body
        .map_err(|error| match error.is::<LengthLimitError>() {
            true => malformed("a metered request holds at most 32 MiB"),
            false => malformed("the request's body did not arrive"),
        })?
        .to_bytes();
    drop(room.split(most - bytes.len()));
    Ok(Buffered { bytes, _room: room })
}

fn put_back(request: &mut Request<Body>, body: Buffered) {
    let headers = request.headers_mut();
    headers.remove(header::TRANSFER_ENCODING);
    headers.insert(header::CONTENT_LENGTH, body.bytes.len().into());
    *request.body_mut() = whole(Bytes::from_owner(body));
}

/// `request` is `None` for a tunnel. With no budget on tokens or money, what cannot be metered passes.
pub async fn reserve(
    caller: &Caller,
    host: &Host,
    meter: Option<Meter>,
    request: Option<&mut (Request<Body>, Seen)>,
) -> Result<(Option<Metered>, Tab), Denial> {
    let is_budgeted = caller.has_budget_on_models();
    let unmetered = |why: String| match is_budgeted {
        true => {
            Err(unpriced(format!("this has a budget on it and cannot be metered, since {why}")))
        }
        false => caller
            .may_pick(Err(&why))
            .map(|()| (None, Tab { is_unmetered: true, ..Tab::default() })),
    };
    let only_reads =
        request.as_ref().is_some_and(|(_, seen)| seen.method == "GET" && !seen.upgrades);
    let (Some(meter), Some((request, seen))) = (meter, request) else {
        return match Meter::of(host).filter(|_| !only_reads) {
            Some(name) => unmetered(format!(r#"the grant for {host} lacks meter = "{name}""#)),
            None => Ok((None, Tab::default())),
        };
    };
    let endpoint = match meter.errand(&seen.method, &seen.sent, seen.upgrades) {
        Errand::Model(endpoint) => endpoint,
        Errand::Free => return Ok((None, Tab::default())),
        Errand::Unknown => {
            return unmetered(
                "the meter knows only chat completions, responses, embeddings and messages".into(),
            );
        }
    };
    let mut body = read(caller, request).await?;
    let bytes = body.bytes.clone();
    let call = match caller.evaluate(move || Ok(Call::read(endpoint, &bytes))).await? {
        Ok(call) => call,
        Err(why) => {
            put_back(request, body);
            return unmetered(why);
        }
    };
    caller.may_pick(Ok(&call.model))?;
    let price = Price::of(&caller.profile, &call.model);
    let hold =
        if is_budgeted { caller.hold(ask(caller, &call, price.as_ref())?).await? } else { None };
    let cap = hold.as_ref().map(|it| it.units).filter(|_| endpoint != Endpoint::Embeddings);
    let input = call.most_input(price.as_ref()).unwrap_or(body.bytes.len() as u64);
    let worst = call.worst(price.as_ref(), input, cap.unwrap_or(call.most_output(price.as_ref())));
    let mut metered = Metered { call, price, worst, cap, reader: None };
    if let Some(changed) =
        metered.call.rewrite(cap).map_err(|error| malformed(error.to_string()))?
    {
        body.bytes = changed.into();
    }
    put_back(request, body);
    request.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    Ok((Some(metered), Tab { hold, ..Tab::default() }))
}

/// For all of the input, and as much output as can be paid for.
fn ask(caller: &Caller, call: &Call, price: Option<&Price>) -> Result<Ask, Denial> {
    let key = format!("[prices.{:?}]", clip(&call.model, 128));
    let (spend, tokens) = (caller.budgets(Measure::Spend), caller.budgets(Measure::Tokens));
    if let Some(what) = &call.unpriceable {
        return Err(unpriced(format!(
            "this has a budget on it, and {what} has no price that bounds it"
        )));
    }
    if price.is_none() && !spend.is_empty() {
        return Err(unpriced(format!(
            "this has a spend limit on it, and its model has no price; add {key} to the profile, with `input` and `output`"
        )));
    }
    let input = call.most_input(price).ok_or_else(|| unpriced(format!("this refers to content elsewhere, so its input could be the model's whole context, which is not known; add `context` to {key} in the profile")))?;
    let (fixed, most) = (call.worst(price, input, 0), call.most_output(price));
    let line = |base, each: u64| {
        move |budget| Line { budget, base, per_million_units: each.saturating_mul(call.choices) }
    };
    let mut lines = Vec::from_iter(tokens.into_iter().map(line(fixed.total(), 1_000_000)));
    if let Some(price) = price {
        lines.extend(spend.into_iter().map(line(
            price.cost(call.endpoint, &fixed).0,
            price.rates(call.endpoint, input).output,
        )));
    }
    let (most, least) =
        (most.min(u32::MAX.into()), call.least_output.min(most).min(u32::MAX.into()));
    Ok(Ask { lines, least, enough: ENOUGH_OUTPUT.max(least), most, ..Ask::default() })
}

impl Metered {
    pub fn detail(&self) -> redoubt_gate::Detail {
        [
            Some(("model", json!(clip(&self.call.model, 128)))),
            self.cap.map(|cap| ("output_cap", json!(cap))),
        ]
        .into_iter()
        .flatten()
        .collect()
    }

    pub fn begin_reply(&mut self, reply: &mut Parts) {
        let is_stream = reply
            .headers
            .get(header::CONTENT_TYPE)
            .is_some_and(|it| it.as_bytes().starts_with(b"text/event-stream"));
        if is_stream && self.call.hides_usage {
            reply.headers.remove(header::CONTENT_LENGTH);
        }
        self.reader = Some(Reader::new(self.call.endpoint, is_stream, self.call.hides_usage));
    }

    /// What to pass on.
    pub fn feed(&mut self, piece: Bytes) -> Bytes {
        self.reader.as_mut().and_then(|it| it.feed(&piece)).map_or(piece, Bytes::from)
    }

    pub fn finish(&mut self) -> Bytes {
        self.reader.as_mut().map(Reader::finish).unwrap_or_default().into()
    }

    /// What is not known is charged as the most that it could have been.
    pub fn charge(&self, permit: &mut Permit, is_sent: bool, status: Option<u16>) {
        const OVERLOADED: u16 = 529;
        let was_turned_away = status.is_some_and(|it| {
            (300..500).contains(&it) && it != StatusCode::REQUEST_TIMEOUT
                || it == StatusCode::SERVICE_UNAVAILABLE
                || it == OVERLOADED
        });
        let (tokens, is_estimate) = match self.reader.as_ref().and_then(Reader::tokens) {
            Some((tokens, true)) => (tokens, false),
            Some((so_far, false)) => {
                (Tokens { output: self.worst.output.max(so_far.output), ..so_far }, true)
            }
            None if !is_sent || was_turned_away => (Tokens::default(), false),
            None => (self.worst, true),
        };
        permit.note("usage", json!(tokens));
        let cost = self.price.as_ref().map(|it| it.cost(self.call.endpoint, &tokens));
        permit.charge(Charge { cost, tokens: Some(tokens.total()), is_estimate });
    }
}
