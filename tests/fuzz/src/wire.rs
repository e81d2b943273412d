//! What passes through a door. An answer must not depend on how the bytes were split.

use redoubt_egress::{hello, scrub::Scrubber, socks, websocket};
use redoubt_gate::framing;
use redoubt_model::meter::{Bound, Call, Catalogue, Dialect, Endpoint, Provider, Reader, Shape};
use tokio::io::{AsyncReadExt, copy, empty, join, sink};

const SECRET: &str = "k3y-of-the-run";

fn wait<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(work)
}

pub fn framing(bytes: &[u8]) {
    let conflicts = async |at| {
        let (first, second) = bytes.split_at(at);
        let (mut stream, requests) = framing::follow(join(first.chain(second), sink()));
        copy(&mut stream, &mut sink()).await.unwrap();
        [(); 8].map(|()| requests.next_conflicts())
    };
    assert_eq!(wait(conflicts(0)), wait(conflicts(bytes.len() / 2)));
}

/// The first bytes of a SOCKS connection, or of a tunnel, which must go on unchanged.
pub fn opening(bytes: &[u8]) {
    let _ = wait(socks::read_request(5, &mut join(bytes, sink())));
    let mut rest = bytes;
    if let Ok(Ok(first)) = wait(hello::read_checked(&mut rest, &"origin.test".parse().unwrap())) {
        assert_eq!([&first, rest].concat(), bytes);
    }
}

pub fn scrub(bytes: &[u8]) {
    let new = || {
        let mut scrubber = Scrubber::default();
        scrubber.add(SECRET);
        scrubber
    };
    let holds_it = |bytes: &[u8]| bytes.windows(SECRET.len()).any(|it| it == SECRET.as_bytes());
    let (mut scrubber, size) = (new(), usize::from(bytes.first().unwrap_or(&0) % 32) + 1);
    let mut passed =
        Vec::from_iter(bytes.chunks(size).flat_map(|it| scrubber.feed(it.to_vec().into())));
    passed.extend(scrubber.flush());
    assert!(passed.len() == bytes.len() && !holds_it(&passed));
    passed.clear();
    let _ = wait(websocket::relay(join(empty(), &mut passed), join(bytes, sink()), &mut new()));
    assert!(!holds_it(&passed));
}

/// A request that was capped asks for no more than the cap, whatever else was taken from it.
pub fn model_call(bytes: &[u8]) {
    let provider = Provider::default();
    let catalogue =
        Catalogue { profile: Default::default(), updates: Default::default(), provider };
    Shape::of(bytes);
    for endpoint in Endpoint::ALL {
        let target = || redoubt_model::meter::Target { endpoint, model: Some("gpt-4o".into()) };
        let Ok(call) = Call::read(target(), bytes) else { continue };
        call.count_request("/v1/models/gpt-4o:generateContent");
        let mut bound = Bound::new(call, catalogue.clone(), true);
        let [_, leanest] = bound.lean_plans();
        assert!(bound.at_most(leanest, 100).cost <= bound.at_most(bound.whole(), 100).cost);
        let capped = bound.call.rewrite(Some((leanest, 100)), Dialect::of(provider)).unwrap();
        let again = Call::read(target(), capped.as_deref().unwrap_or(bytes)).unwrap();
        assert!(endpoint == Endpoint::Compact || again.most_output(None) <= 100);
    }
}

pub fn model_reply(bytes: &[u8]) {
    for (endpoint, is_stream) in Endpoint::ALL.into_iter().flat_map(|it| [(it, true), (it, false)])
    {
        let read = |size| {
            let mut reader = Reader::new(endpoint, is_stream, true);
            let passed =
                Vec::from_iter(bytes.chunks(size).filter_map(|it| reader.feed(it)).flatten());
            (passed, reader.finish(), format!("{:?}", reader.report()))
        };
        assert_eq!(read(7), read(usize::MAX));
    }
}
