//! A call to a model: read whole, capped to what the budgets can pay for, and charged by its reply.

mod body;
mod charge;
mod hold;
mod memory;
mod retry;
mod socket;

use std::sync::Arc;

use http::{HeaderValue, Request, header};
use hyper::body::Body as _;
use redoubt_gate::{Caller, Tab};
use redoubt_model::{
    meter::{Call, Errand, Meter, Provider, Shape},
    policy::{Advice, Denial, egress::Seen, rule},
};

use self::{body::Buffered, hold::Asker};
pub use self::{
    charge::{Metered, linger},
    memory::Memory,
    retry::Again,
    socket::Session,
};
use crate::{
    answers::Body,
    proxy::{Proxy, Site},
};

const UNKNOWN: &str =
    r#"no meter reads such a request; if it bills nothing, grant it with meter = "none""#;

/// What a crossing takes with it to be metered.
#[derive(Default)]
pub struct Meters {
    pub call: Option<Metered>,
    pub again: Option<Again>,
    pub session: Option<Session>,
}

fn unpriced(reason: String) -> Denial {
    Denial::new(rule::UNPRICED, Advice::GiveUp, reason)
}

/// With no budget on tokens or money, what cannot be metered passes.
fn unmetered(caller: &Caller, why: &str) -> Result<(Meters, Tab), Denial> {
    if caller.has_budget_on_models() {
        return Err(unpriced(format!(
            "this has a budget on it and cannot be metered, since {why}"
        )));
    }
    caller.may_pick(Err(why))?;
    Ok((Meters::default(), Tab { is_unmetered: true, ..Tab::default() }))
}

fn may_be_a_post(request: &Request<Body>) -> bool {
    let query = percent_encoding::percent_decode_str(request.uri().query().unwrap_or_default());
    !request.body().is_end_stream()
        || query.decode_utf8_lossy().to_lowercase().contains("httpmethod")
}

/// `request` is `None` for a tunnel, and `meter` is its grant's.
pub async fn reserve(
    proxy: &Arc<Proxy>,
    site: &Site,
    meter: Option<Meter>,
    request: Option<&mut (Request<Body>, Seen)>,
) -> Result<(Meters, Tab), Denial> {
    let (caller, provider) = (&proxy.caller, Provider::of(&site.destination.host));
    let Some((request, seen)) = request else {
        return match provider.name.filter(|_| meter != Some(Meter::Off)) {
            Some(_) => unmetered(caller, "a tunnel to a model's host hides its requests"),
            None => Ok(Default::default()),
        };
    };
    let is_budgeted = caller.has_budget_on_models();
    let is_model_host = meter.is_some() || provider.name.is_some();
    // With the shape that a body must have to be let by as something other than a call.
    let (target, is_ordinary): (_, fn(Shape) -> bool) = match Errand::of(meter, provider, seen) {
        Errand::Unknown => return unmetered(caller, UNKNOWN),
        // Google's servers take any method for a POST if the query says so.
        Errand::Free | Errand::Ordinary
            if is_model_host
                && meter != Some(Meter::Off)
                && seen.method != "POST"
                && may_be_a_post(request) =>
        {
            return unmetered(caller, UNKNOWN);
        }
        Errand::Socket => {
            let asker = Asker::new(proxy, site, request);
            let session = Some(Session::new(asker, seen.clone(), is_model_host)?);
            // Messages that were compressed together could not be read or changed one by one.
            request.headers_mut().remove(header::SEC_WEBSOCKET_EXTENSIONS);
            return Ok((Meters { session, ..Meters::default() }, Tab::default()));
        }
        Errand::Model(target) => (Some(target), |_| false),
        // The gateway sends only MCP to a remote tool server.
        _ if proxy.is_remote => return Ok(Default::default()),
        Errand::Perhaps(target) if is_budgeted || target.is_some() && body::fits(request) => {
            (target, |it| it == Shape::Other)
        }
        Errand::Unlisted if is_budgeted && body::may_be_json(request) => {
            (None, |it| it != Shape::Call)
        }
        _ => return Ok(Default::default()),
    };
    let (body, mut asker) =
        (Buffered::read(caller, request).await?, Asker::new(proxy, site, request));
    let (bytes, coding) = (body.bytes.clone(), body::coding(request.headers()));
    let read = move || {
        let plain = body::decode(&coding, bytes);
        if is_ordinary(plain.as_ref().map_or(Shape::Unreadable, |it| Shape::of(it))) {
            return Ok(None);
        }
        let plain = plain?;
        Ok(Some((Call::read(target.ok_or(UNKNOWN)?, &plain)?, plain)))
    };
    let (call, plain) = match caller.evaluate(move || Ok::<Result<_, String>, _>(read())).await? {
        Ok(Some(read)) => read,
        other => {
            body::put(request, body.holding(None));
            return other.map_or_else(|why| unmetered(caller, &why), |_| Ok(Default::default()));
        }
    };
    // What is sent is what was read, so no provider can unpack it into something else.
    asker.head.headers.remove(header::CONTENT_ENCODING);
    request.headers_mut().remove(header::CONTENT_ENCODING);
    let plain = body.holding(Some(plain));
    let (mut metered, tab) = asker.hold(call).await?;
    let again = Again::of(asker, &metered, &plain);
    body::put(request, metered.rewrite(plain)?);
    request.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    Ok((Meters { call: Some(metered), again, session: None }, tab))
}
