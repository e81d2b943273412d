//! SOCKS5 (RFC 1928): CONNECT, with no authentication, since the connection's origin is its identity.

use std::{io, net::IpAddr, time::Duration};

use redoubt_chassis::web::Io;
use redoubt_model::{
    host::Host,
    policy::{Denial, rule},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::timeout,
};

use crate::{
    answers::Unmade,
    destination::{Destination, malformed},
};

/// No HTTP request starts with either. Version 4 is known only to be refused in its own terms.
pub const VERSIONS: [u8; 2] = [4, 5];
const REQUEST_LIMIT: Duration = Duration::from_secs(30);

const SUCCEEDED: u8 = 0;
const FAILED: u8 = 1;
const NOT_ALLOWED: u8 = 2;
const UNREACHABLE: u8 = 4;
const REFUSED: u8 = 5;
const NO_SUCH_COMMAND: u8 = 7;
const NO_SUCH_ADDRESS_TYPE: u8 = 8;

/// What to answer, and what to record.
type Unread = (Vec<u8>, Denial);

fn reply(code: u8) -> Vec<u8> {
    vec![5, code, 0, 1, 0, 0, 0, 0, 0, 0]
}

async fn fixed<const N: usize>(client: &mut impl Io) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    client.read_exact(&mut bytes).await.map(|_| bytes)
}

async fn counted(client: &mut impl Io) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; client.read_u8().await?.into()];
    client.read_exact(&mut bytes).await.map(|_| bytes)
}

async fn negotiate(client: &mut impl Io) -> io::Result<Result<Destination, Unread>> {
    let refuse = |answer, reason: &str| Ok(Err((answer, malformed(reason))));
    if !counted(client).await?.contains(&0) {
        return refuse(vec![5, 0xff], "this SOCKS door takes no credentials");
    }
    client.write_all(&[5, 0]).await?;
    let [version, command, _, kind] = fixed(client).await?;
    let host = match (version, kind) {
        (5, 1) => Ok(Host::Address(IpAddr::from(fixed::<4>(client).await?))),
        (5, 3) => String::from_utf8_lossy(&counted(client).await?).parse(),
        (5, 4) => Ok(Host::Address(IpAddr::from(fixed::<16>(client).await?).to_canonical())),
        (5, _) => return refuse(reply(NO_SUCH_ADDRESS_TYPE), "SOCKS5 has no such type of address"),
        _ => return refuse(reply(FAILED), "this is not a SOCKS5 request"),
    };
    match (command, host, client.read_u16().await?) {
        (1, Ok(host), port) => Ok(Ok(Destination { host, port })),
        (1, Err(reason), _) => refuse(reply(FAILED), &reason),
        _ => refuse(reply(NO_SUCH_COMMAND), "of SOCKS5, only CONNECT is carried"),
    }
}

/// After the first byte, which is `version`.
pub async fn read_request(version: u8, client: &mut impl Io) -> Result<Destination, Unread> {
    if version != 5 {
        return Err((
            vec![0, 91, 0, 0, 0, 0, 0, 0],
            malformed("SOCKS4 is not carried; use socks5h://"),
        ));
    }
    let read = timeout(REQUEST_LIMIT, negotiate(client)).await.ok().and_then(Result::ok);
    read.unwrap_or_else(|| Err((reply(FAILED), malformed("the SOCKS request was cut short"))))
}

pub async fn grant(client: &mut impl Io) -> bool {
    client.write_all(&reply(SUCCEEDED)).await.is_ok()
}

pub fn refusal(unmade: &Unmade) -> Vec<u8> {
    reply(match unmade {
        Unmade::Denied(denial) if denial.rule == rule::UNRESOLVED => UNREACHABLE,
        Unmade::Denied(_) => NOT_ALLOWED,
        Unmade::Unanswered(..) => REFUSED,
    })
}

pub async fn close_with(answer: &[u8], mut client: impl Io) -> bool {
    client.write_all(answer).await.is_ok() && client.shutdown().await.is_ok()
}
