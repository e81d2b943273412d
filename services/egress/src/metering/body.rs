//! A request's body, read whole and unpacked.

use std::io::{self, Read};

use bytes::Bytes;
use flate2::read::{MultiGzDecoder, ZlibDecoder};
use http::{HeaderMap, Request, header};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Body as _;
use redoubt_gate::Caller;
use redoubt_model::policy::Denial;
use ruzstd::decoding::StreamingDecoder;
use tokio::sync::OwnedSemaphorePermit;

use crate::{
    answers::{Body, whole},
    destination::malformed,
};

pub const MAX_BODY_BYTES: usize = 32 << 20;

/// A body keeps its share of the run's room until it has been sent.
pub struct Buffered {
    pub bytes: Bytes,
    room: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Buffered {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Unless it says that it is too long to be read whole.
pub fn fits(request: &Request<Body>) -> bool {
    request.body().size_hint().lower() <= MAX_BODY_BYTES as u64
}

/// A body of no stated length may be one half of a conversation, and must not be waited for. curl
/// calls any body a form.
pub fn may_be_json(request: &Request<Body>) -> bool {
    let kind = request.headers().get(header::CONTENT_TYPE).map(|it| it.as_bytes());
    let kind = String::from_utf8_lossy(kind.unwrap_or(b"json")).to_lowercase();
    request.body().size_hint().exact().is_some_and(|it| it > 0)
        && fits(request)
        && ["json", "urlencoded", "text/plain"].iter().any(|it| kind.contains(it))
}

/// Empty for a body that is not compressed.
pub fn coding(headers: &HeaderMap) -> String {
    let all = headers.get_all(header::CONTENT_ENCODING).iter();
    let names = all.map(|it| String::from_utf8_lossy(it.as_bytes()).trim().to_lowercase());
    Vec::from_iter(names.filter(|it| it != "identity")).join(", ")
}

fn unzstd(mut packed: &[u8], plain: &mut Vec<u8>) -> io::Result<usize> {
    while !packed.is_empty() && plain.len() <= MAX_BODY_BYTES {
        let frame = StreamingDecoder::new_with_max_window_size(&mut packed, MAX_BODY_BYTES as u64);
        read_within_bound(frame.map_err(io::Error::other)?, plain)?;
    }
    Ok(plain.len())
}

fn read_within_bound(from: impl Read, plain: &mut Vec<u8>) -> io::Result<usize> {
    from.take((MAX_BODY_BYTES + 1 - plain.len()) as u64).read_to_end(plain)
}

/// The error says why the body cannot be read.
pub fn decode(coding: &str, packed: Bytes) -> Result<Bytes, String> {
    let mut plain = Vec::new();
    let read = match coding {
        "" => return Ok(packed),
        "gzip" | "x-gzip" => read_within_bound(MultiGzDecoder::new(&packed[..]), &mut plain),
        "deflate" => read_within_bound(ZlibDecoder::new(&packed[..]), &mut plain),
        "zstd" => unzstd(&packed, &mut plain),
        _ => return Err("its body is compressed, and not with gzip, deflate or zstd".into()),
    };
    match read {
        Err(_) => Err(format!("its body is not valid {coding}")),
        Ok(_) if plain.len() > MAX_BODY_BYTES => Err("its body unpacks to over 32 MiB".into()),
        Ok(_) => Ok(plain.into()),
    }
}

impl Buffered {
    /// Takes room for as much as the body could unpack to.
    pub async fn read(caller: &Caller, request: &mut Request<Body>) -> Result<Self, Denial> {
        let stated = request.body().size_hint().upper();
        let stated = stated.filter(|_| coding(request.headers()).is_empty());
        let most = stated.map_or(MAX_BODY_BYTES, |it| MAX_BODY_BYTES.min(it as usize));
        let room = caller.bodies().acquire_many_owned(most as u32).await;
        let room = room.map_err(|error| malformed(error.to_string()))?;
        let body = Limited::new(std::mem::take(request.body_mut()), most).collect().await;
        let body = body.map_err(|error| match error.is::<LengthLimitError>() {
            true => malformed("a metered request holds at most 32 MiB"),
            false => malformed("the request's body did not arrive"),
        })?;
        Ok(Self { bytes: body.to_bytes(), room })
    }

    /// `other` in place of what was read, keeping only the room that it needs.
    pub fn holding(mut self, other: Option<Bytes>) -> Bytes {
        self.bytes = other.unwrap_or(self.bytes);
        drop(self.room.split(self.room.num_permits().saturating_sub(self.bytes.len())));
        Bytes::from_owner(self)
    }
}

/// A new body, which keeps the room of the one that it was made from.
pub fn in_place_of(old: Bytes, new: Vec<u8>) -> Bytes {
    struct Rewritten {
        new: Vec<u8>,
        _old: Bytes,
    }
    impl AsRef<[u8]> for Rewritten {
        fn as_ref(&self) -> &[u8] {
            &self.new
        }
    }
    Bytes::from_owner(Rewritten { new, _old: old })
}

pub fn put(request: &mut Request<Body>, body: Bytes) {
    let headers = request.headers_mut();
    headers.remove(header::TRANSFER_ENCODING);
    headers.insert(header::CONTENT_LENGTH, body.len().into());
    *request.body_mut() = whole(body);
}

#[cfg(test)]
mod tests {
    use ruzstd::encoding::{CompressionLevel, compress_to_vec};

    use super::*;

    #[test]
    fn m3_every_frame_of_a_body_is_unpacked_and_a_bomb_is_not() {
        let pack = |plain: &[u8]| compress_to_vec(plain, CompressionLevel::Fastest);
        assert_eq!(decode("zstd", [pack(b"{"), pack(b"}")].concat().into()).unwrap(), "{}");
        let bomb = pack(&[b' '; 1 << 20]).repeat(33);
        assert!(decode("zstd", bomb.into()).unwrap_err().contains("over 32 MiB"));
        assert!(decode("gzip", "{}".into()).is_err() && decode("br", "{}".into()).is_err());
    }
}
