//! What passes through a door. An answer must not depend on how the bytes were split.

use redoubt_egress::{hello, scrub::Scrubber, socks, websocket};
use redoubt_gate::framing;
use redoubt_model::meter::{Call, Endpoint, Reader};
use tokio::io::{AsyncReadExt, copy, empty, join, sink};

const ENDPOINTS: [Endpoint; 4] =
    [Endpoint::Chat, Endpoint::Responses, Endpoint::Embeddings, Endpoint::Messages];
const SECRET: &str = "k3y-of-the-run";

fn wait<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(work)
}

pub fn framing(bytes: &[u8]) {
    let conflicts = async |at| {
        let (first, second) = bytes.split_at(at);
        let (mut stream, requests) = framing::follow(first.chain(second));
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

/// A request that was capped asks for no more than the cap.
pub fn model_call(bytes: &[u8]) {
    for endpoint in ENDPOINTS {
        let Ok(mut call) = Call::read(endpoint, bytes) else { continue };
        call.worst(None, call.most_input(None).unwrap_or(u64::MAX), call.most_output(None)).total();
        let capped = call.rewrite(Some(100)).unwrap();
        let again = Call::read(endpoint, capped.as_deref().unwrap_or(bytes)).unwrap();
        assert!(again.most_output(None) <= 100);
    }
}

pub fn model_reply(bytes: &[u8]) {
    for (endpoint, is_stream) in ENDPOINTS.into_iter().flat_map(|it| [(it, true), (it, false)]) {
        let read = |size| {
            let mut reader = Reader::new(endpoint, is_stream, true);
            let passed =
                Vec::from_iter(bytes.chunks(size).filter_map(|it| reader.feed(it)).flatten());
            (passed, reader.finish(), reader.tokens())
        };
        assert_eq!(read(7), read(usize::MAX));
    }
}
