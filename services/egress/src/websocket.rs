//! A request that has become a WebSocket.

use std::io;

use bytes::Bytes;
use redoubt_chassis::{
    link::{Broken, pump},
    web::Io,
};
use redoubt_gate::Outcome;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, split};

use crate::scrub::Scrubber;

const PIECE_BYTES: u64 = 64 << 10;
const FINAL: u8 = 0x80;
const CONTROL: u8 = 0x08;
const MASKED: u8 = 0x80;
const RESERVED: u8 = 0x70;

pub async fn relay(
    client: impl Io,
    origin: impl Io,
    scrubber: &mut Scrubber,
) -> io::Result<Outcome> {
    let ((from_client, to_client), (from_origin, to_origin)) = (split(client), split(origin));
    let inward = async {
        if scrubber.is_idle() {
            pump(from_origin, to_client).await
        } else {
            scrubbed(BufReader::new(from_origin), to_client, scrubber).await
        }
    };
    let outward = async {
        match pump(from_client, to_origin).await {
            Err(Broken::Reader(error)) => Err(Broken::Writer(error)),
            Err(Broken::Writer(_)) | Ok(()) => Ok(()),
        }
    };
    match tokio::try_join!(outward, inward) {
        Ok(_) => Ok(Outcome::Completed),
        Err(Broken::Writer(_)) => Ok(Outcome::Cancelled),
        Err(Broken::Reader(error)) => Err(error),
    }
}

/// Scrubbed once more as a whole, which is all that a control frame gets.
fn frame(first: u8, payload: &[u8], scrubber: &mut Scrubber) -> Vec<u8> {
    let length = match payload.len() {
        short @ ..126 => vec![short as u8],
        medium @ ..65_536 => [&[126][..], &(medium as u16).to_be_bytes()].concat(),
        long => [&[127][..], &(long as u64).to_be_bytes()].concat(),
    };
    let head = [&[first][..], &length].concat();
    let mut frame = [&head, payload].concat();
    // With its head: an origin that ignores the framing can send a secret that starts as the length.
    scrubber.blank(&mut frame);
    frame[..head.len()].copy_from_slice(&head);
    frame
}

/// Messages are cut into frames anew, so that a secret which spans two is found, and what is held
/// back is let go at each message's end.
async fn scrubbed(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    scrubber: &mut Scrubber,
) -> Result<(), Broken> {
    loop {
        let first = match from.read_u8().await {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                return to.shutdown().await.map_err(Broken::Writer);
            }
            read => read.map_err(Broken::Reader)?,
        };
        let length = async {
            match from.read_u8().await? {
                second
                    if second & MASKED != 0
                        || first & RESERVED != 0
                        || first & CONTROL != 0 && second > 125 =>
                {
                    Err(io::Error::other("the origin sent a frame that cannot be scrubbed"))
                }
                126 => from.read_u16().await.map(u64::from),
                127 => from.read_u64().await,
                short => Ok(short.into()),
            }
        };
        let (mut left, mut opcode) = (length.await.map_err(Broken::Reader)?, first & 0x0f);
        loop {
            let mut piece = vec![0; left.min(PIECE_BYTES) as usize];
            from.read_exact(&mut piece).await.map_err(Broken::Reader)?;
            left -= piece.len() as u64;
            let is_last = left == 0 && first & FINAL != 0;
            // A control frame may come in the middle of a message, and is no part of it.
            let payload = if first & CONTROL != 0 {
                piece
            } else {
                [scrubber.feed(piece.into()), if is_last { scrubber.flush() } else { Bytes::new() }]
                    .concat()
            };
            let frame = frame(opcode | if is_last { FINAL } else { 0 }, &payload, scrubber);
            to.write_all(&frame).await.map_err(Broken::Writer)?;
            to.flush().await.map_err(Broken::Writer)?;
            opcode = 0;
            if left == 0 {
                break;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_secret_in_a_control_frame_is_blanked() {
        let (mut scrubber, mut passed) = (Scrubber::default(), Vec::new());
        scrubber.add("k3y-value");
        assert!(scrubbed(&b"\x89\x09k3y-value"[..], &mut passed, &mut scrubber).await.is_ok());
        assert_eq!((&passed[..], scrubber.found), (&b"\x89\x09*********"[..], 1));
    }
}
