//! Reads the server name from the start of a tunnel, so that a grant for one host cannot reach
//! another behind the same address.

use std::{io, time::Duration};

use redoubt_model::{
    host::Host,
    policy::{Advice, Denial, rule},
};
use rustls::server::Acceptor;
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    time::timeout,
};

const MAX_HELLO_BYTES: usize = 64 << 10;
const HELLO_LIMIT: Duration = Duration::from_secs(90);
/// Every TLS record type, and not only a handshake's: some servers skip a leading alert.
const TLS_RECORD_TYPES: std::ops::RangeInclusive<u8> = 20..=24;

/// The client's first bytes, if they may be sent on. Those that are not TLS are.
pub async fn read_checked(
    client: &mut (impl AsyncRead + Unpin),
    host: &Host,
) -> io::Result<Result<Vec<u8>, Denial>> {
    let mut bytes = Vec::with_capacity(4 << 10);
    client.read_buf(&mut bytes).await?;
    if !bytes.first().is_some_and(|first| TLS_RECORD_TYPES.contains(first)) {
        return Ok(Ok(bytes));
    }
    let refuse =
        |reason: String| Ok(Err(Denial::new(rule::TLS_SERVER_NAME, Advice::GiveUp, reason)));
    match timeout(HELLO_LIMIT, server_name(client, &mut bytes)).await.unwrap_or(Ok(Err(())))? {
        Err(()) => refuse(format!(
            "the tunnel to {host} starts like TLS, but with no readable ClientHello"
        )),
        Ok(Some(name)) if name.parse().as_ref() != Ok(host) => {
            refuse(format!("the tunnel is to {host}, but its TLS server name is {name}"))
        }
        Ok(_) => Ok(Ok(bytes)),
    }
}

/// Reads into `bytes` until they hold a whole ClientHello, however it is fragmented.
async fn server_name(
    client: &mut (impl AsyncRead + Unpin),
    bytes: &mut Vec<u8>,
) -> io::Result<Result<Option<String>, ()>> {
    let (mut acceptor, mut fed) = (Acceptor::default(), 0);
    loop {
        if fed == bytes.len() && (fed > MAX_HELLO_BYTES || client.read_buf(bytes).await? == 0) {
            return Ok(Err(()));
        }
        let Ok(taken @ 1..) = acceptor.read_tls(&mut &bytes[fed..]) else { return Ok(Err(())) };
        fed += taken;
        match acceptor.accept() {
            Ok(Some(hello)) => {
                return Ok(Ok(hello.client_hello().server_name().map(str::to_owned)));
            }
            Ok(None) => {}
            Err(_) => return Ok(Err(())),
        }
    }
}
