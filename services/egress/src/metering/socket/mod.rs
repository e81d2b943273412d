//! OpenAI's Responses API over a WebSocket. The door ends the socket on both sides, so that it can
//! hold each `response.create` before the provider has it.

mod create;

use std::{
    collections::BTreeMap,
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use bytes::Bytes;
use futures::{
    SinkExt, StreamExt,
    stream::{SplitSink, SplitStream},
};
use parking_lot::Mutex;
use redoubt_chassis::web::Io;
use redoubt_gate::Outcome;
use redoubt_model::policy::{Advice, Denial, egress::Seen, rule};
use serde_json::value::RawValue;
use tokio::{
    sync::{Mutex as AsyncMutex, Notify, OwnedSemaphorePermit},
    time::timeout,
};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{
        Message,
        protocol::{CloseFrame, Role, WebSocketConfig},
    },
};

use self::create::{Event, Pending};
use super::{
    body::MAX_BODY_BYTES,
    charge::{is_turned_away, linger},
    hold::Asker,
};
use crate::{answers, scrub::Scrubber};

/// How long a call waits for the one before it in its lane.
const TURN_LIMIT: Duration = Duration::from_secs(3600);
const CLOSE_LIMIT: Duration = Duration::from_secs(1);

type Socket = WebSocketStream<Box<dyn Io>>;

pub struct Session {
    asker: Arc<Asker>,
    /// The request that opened it.
    seen: Seen,
    /// Otherwise the path may be some other service's, whose messages are no calls.
    is_model_host: bool,
    _room: OwnedSemaphorePermit,
}

/// The calls that are under way, by their `stream_id`. A lane has one at a time, so that each event
/// is known to be that one's.
struct Lanes {
    calls: Mutex<BTreeMap<String, Pending>>,
    has_room: Notify,
    /// Whether a message that is no call has been sent since the last call. Its answer may still come.
    has_stray: AtomicBool,
    to_client: AsyncMutex<SplitSink<Socket, Message>>,
}

/// The top of a message, whose values are parsed only if they are asked for.
struct Fields<'a>(BTreeMap<String, &'a RawValue>);

impl<'a> Fields<'a> {
    fn of(message: &'a [u8]) -> Self {
        Self(serde_json::from_slice(message).unwrap_or_default())
    }

    fn text(&self, key: &str) -> String {
        self.0.get(key).and_then(|it| serde_json::from_str(it.get()).ok()).unwrap_or_default()
    }
}

fn scrubbed(message: Message, scrubber: &mut Scrubber) -> Message {
    let mut blank = |bytes: &[u8]| {
        let mut bytes = bytes.to_vec();
        scrubber.blank(&mut bytes);
        bytes
    };
    let mut text = |it: &str| String::from_utf8_lossy(&blank(it.as_bytes())).as_ref().into();
    match message {
        Message::Text(it) => Message::Text(text(&it)),
        Message::Close(Some(it)) => {
            Message::Close(Some(CloseFrame { reason: text(&it.reason), ..it }))
        }
        Message::Binary(it) => Message::Binary(blank(&it).into()),
        other => other,
    }
}

impl Session {
    pub(super) fn new(asker: Asker, seen: Seen, is_model_host: bool) -> Result<Self, Denial> {
        let _room = asker.proxy.caller.room_for_model_socket().ok_or_else(|| {
            Denial::new(
                rule::DEADLINE,
                Advice::Wait,
                "too many of this run's WebSockets to models are open",
            )
        })?;
        Ok(Self { asker: Arc::new(asker), seen, is_model_host, _room })
    }

    /// However this ends, even by being dropped, each call that is under way is charged.
    pub async fn relay(
        &self,
        client: Box<dyn Io>,
        origin: Box<dyn Io>,
        scrubber: &mut Scrubber,
    ) -> io::Result<Outcome> {
        let most = Some(MAX_BODY_BYTES);
        let config = Some(WebSocketConfig::default().max_message_size(most).max_frame_size(most));
        let (to_client, from_client) =
            Socket::from_raw_socket(client, Role::Server, config).await.split();
        let (mut to_origin, mut from_origin) =
            Socket::from_raw_socket(origin, Role::Client, config).await.split();
        let to_client = AsyncMutex::new(to_client);
        let lanes = Lanes {
            calls: Mutex::default(),
            has_room: Notify::new(),
            has_stray: AtomicBool::new(false),
            to_client,
        };
        let ended = tokio::select! {
            biased;
            ended = lanes.inward(&mut from_origin, scrubber) => ended,
            ended = self.outward(from_client, &mut to_origin, &lanes) => ended,
        };
        let budgeted = lanes.calls.lock().values().find_map(|it| it.metered.budgeted.clone());
        if ended.is_ok() {
            tokio::select! {
                () = linger(budgeted.as_ref()) => {}
                () = lanes.read_to_the_end(&mut from_origin) => {}
            }
        }
        let Lanes { calls, to_client, .. } = lanes;
        let mut to_client = to_client.into_inner();
        for mut call in calls.into_inner().into_values() {
            call.end(if ended.is_ok() { Outcome::Cancelled } else { Outcome::CutShort });
        }
        let _ = timeout(CLOSE_LIMIT, async { tokio::join!(to_client.close(), to_origin.close()) })
            .await;
        ended
    }

    async fn outward(
        &self,
        mut from_client: SplitStream<Socket>,
        to_origin: &mut SplitSink<Socket, Message>,
        lanes: &Lanes,
    ) -> io::Result<Outcome> {
        while let Some(Ok(message)) = from_client.next().await {
            let is_text = match message {
                Message::Text(_) | Message::Binary(_) => message.is_text(),
                Message::Close(_) => {
                    // The provider would cut the calls that are under way before it reports their usage.
                    if lanes.calls.lock().is_empty() {
                        let _ = to_origin.send(message).await;
                    }
                    return Ok(Outcome::Completed);
                }
                // Each side's pings are answered here.
                _ => continue,
            };
            let (lane, passed) = self.admit(message.into_data(), lanes).await?;
            let message = match passed {
                Ok(bytes) if is_text => Message::Text(bytes.try_into().map_err(io::Error::other)?),
                Ok(bytes) => Message::Binary(bytes),
                Err(denial) => {
                    let Asker { proxy, site, .. } = &*self.asker;
                    proxy.tell_launcher(&site.destination, Some(&self.seen), &denial).await;
                    let refusal = Message::text(answers::error_event(&denial, &lane));
                    let _ = lanes.to_client.lock().await.send(refusal).await;
                    continue;
                }
            };
            to_origin.send(message).await.map_err(io::Error::other)?;
        }
        Ok(Outcome::Cancelled)
    }

    /// The message's lane, and what to send on.
    async fn admit(
        &self,
        message: Bytes,
        lanes: &Lanes,
    ) -> io::Result<(String, Result<Bytes, Denial>)> {
        let (bytes, is_model_host) = (message.clone(), self.is_model_host);
        let read = self.asker.proxy.caller.evaluate(move || Ok(Event::read(&bytes, is_model_host)));
        let (lane, event) = read.await.map_err(io::Error::other)?;
        let is_call = matches!(event, Event::Create(_));
        let passed = match event {
            Event::Create(call) => {
                timeout(TURN_LIMIT, lanes.wait_for(&lane)).await?;
                self.create(*call, message).await.map(|(pending, body)| {
                    lanes.calls.lock().insert(lane.clone(), pending);
                    body
                })
            }
            Event::Unreadable(why) => self.let_by(&why).await.map(|()| message),
            Event::Free => Ok(message),
        };
        // An error could answer any message that was sent, so it proves nothing of the other calls.
        if passed.is_ok() {
            let stray = u64::from(lanes.has_stray.swap(!is_call, SeqCst));
            lanes.calls.lock().values_mut().for_each(|it| it.messages += 1 + stray);
        }
        Ok((lane, passed))
    }
}

impl Lanes {
    async fn wait_for(&self, lane: &str) {
        while self.calls.lock().contains_key(lane) {
            self.has_room.notified().await;
        }
    }

    async fn inward(
        &self,
        from_origin: &mut SplitStream<Socket>,
        scrubber: &mut Scrubber,
    ) -> io::Result<Outcome> {
        while let Some(message) = from_origin.next().await {
            let message = message.map_err(io::Error::other)?;
            let goes_on = match &message {
                Message::Text(text) => self.read(text.as_bytes())?,
                Message::Binary(bytes) => self.read(bytes)?,
                Message::Close(_) => false,
                _ => continue,
            };
            let message = scrubbed(message, scrubber);
            self.calls.lock().values_mut().for_each(|it| it.metered.lag.begin());
            if self.to_client.lock().await.send(message).await.is_err() {
                return Ok(Outcome::Cancelled);
            }
            self.calls.lock().values_mut().for_each(|it| it.metered.lag.end());
            if !goes_on {
                break;
            }
        }
        Ok(Outcome::Completed)
    }

    /// For the calls whose client has left.
    async fn read_to_the_end(&self, from_origin: &mut SplitStream<Socket>) {
        self.calls.lock().values_mut().for_each(|it| it.metered.lag.end());
        while !self.calls.lock().is_empty()
            && let Some(Ok(message)) = from_origin.next().await
        {
            let is_event = message.is_text() || message.is_binary();
            if is_event && !self.read(&message.into_data()).unwrap_or(false) {
                break;
            }
        }
    }

    /// Gives an event to its call. Says whether the socket can go on: after an error that leaves a
    /// call's fate unknown, its later events could be taken for the next call's.
    fn read(&self, event: &[u8]) -> io::Result<bool> {
        let (fields, mut calls) = (Fields::of(event), self.calls.lock());
        let (lane, kind) = (fields.text("stream_id"), fields.text("type"));
        let Some(call) = calls.get_mut(&lane) else { return Ok(true) };
        let mut goes_on = true;
        if kind == "error" {
            let status = fields.0.get("status").and_then(|it| it.get().parse().ok());
            call.status = status.filter(|_| !call.has_begun && call.messages == 1);
            goes_on = call.status.is_some_and(is_turned_away);
            call.end(Outcome::Failed);
        } else if call.metered.feed_message(event)? {
            call.end(Outcome::Completed);
        } else {
            call.has_begun |= kind.starts_with("response.");
            return Ok(true);
        }
        calls.remove(&lane);
        self.has_room.notify_one();
        Ok(goes_on)
    }
}
