//! A granted tunnel: bytes both ways, unseen but for how they begin.

use std::io::Cursor;

use redoubt_chassis::link::{Broken, pump};
use redoubt_gate::{Caller, Outcome};
use redoubt_model::{host::Host, policy::Denial};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};

use crate::{
    hello,
    sniff::Sniffer,
    upstream::{Socket, Tally, Upstream},
};

enum Interrupted {
    ByClient,
    ByUpstream(std::io::Error),
    Refused(Denial),
    Web(Vec<u8>),
}

pub enum Ended {
    /// With whether both ways ended in good order.
    Closed(bool),
    /// A budget has it inspected instead. These are the bytes that the client has sent.
    Web(Vec<u8>),
}

/// Sends bytes on until it is known whether they are web traffic, and gives those yet to be sent.
async fn watch(
    (caller, tally): (&Caller, &Tally),
    mut piece: Vec<u8>,
    mut from_client: impl AsyncRead + Unpin,
    mut to_upstream: impl AsyncWrite + Unpin,
) -> Result<Vec<u8>, Interrupted> {
    let mut sniffer = Sniffer::default();
    while !piece.is_empty() {
        match sniffer.feed(&piece) {
            Some(true) if caller.has_budget_on_models() => {
                return Err(Interrupted::Web(sniffer.seen));
            }
            Some(true) => tally.hides_web(),
            Some(false) => {}
            None => {
                to_upstream.write_all(&piece).await.map_err(Interrupted::ByUpstream)?;
                piece.clear();
                from_client.read_buf(&mut piece).await.map_err(|_| Interrupted::ByClient)?;
                continue;
            }
        }
        break;
    }
    Ok(piece)
}

/// `refuse` is told of a refusal before the client's side is cut. `metered` is the run, unless
/// its grant refuses a meter.
pub async fn relay(
    mut client: impl AsyncRead + AsyncWrite + Unpin,
    (mut upstream, socket): (Upstream, Socket),
    host: &Host,
    metered: Option<&Caller>,
    refuse: impl AsyncFnOnce(Denial),
) -> Ended {
    let Upstream { permit, tally } = &mut upstream;
    let both_ways = async {
        let ((mut from_client, to_client), (mut from_upstream, mut to_upstream)) =
            (split(&mut client), split(socket));
        let outward = async {
            let first = hello::read_checked(&mut from_client, host)
                .await
                .map_err(|_| Interrupted::ByClient)?;
            let mut first = first.map_err(Interrupted::Refused)?;
            if let Some(caller) = metered {
                first = watch((caller, tally), first, &mut from_client, &mut to_upstream).await?;
            }
            match pump(Cursor::new(first).chain(from_client), to_upstream).await {
                Err(Broken::Reader(_)) => Err(Interrupted::ByClient),
                // An upstream that stops reading may still have an answer to deliver.
                Err(Broken::Writer(_)) | Ok(()) => Ok(()),
            }
        };
        // Not held for the check: in SSH and SMTP the server speaks first.
        let inward = async {
            pump(&mut from_upstream, to_client).await.map_err(|broken| match broken {
                Broken::Reader(error) => Interrupted::ByUpstream(error),
                Broken::Writer(_) => Interrupted::ByClient,
            })
        };
        tokio::try_join!(outward, inward)?;
        tally.finish();
        Ok(())
    };
    let ended = permit.run(Box::pin(both_ways)).await;
    let whole = matches!(ended, Ok(Ok(())));
    match ended {
        Ok(Ok(())) => permit.settle(Outcome::Completed),
        Ok(Err(Interrupted::ByClient)) => permit.settle(Outcome::Cancelled),
        Ok(Err(Interrupted::ByUpstream(error))) => permit.fail(Outcome::CutShort, error),
        Ok(Err(Interrupted::Refused(denial))) => {
            permit.fail(Outcome::Refused, &denial.reason);
            refuse(denial).await;
        }
        Ok(Err(Interrupted::Web(seen))) => {
            permit.note("inspected", true);
            permit.settle(Outcome::Completed);
            return Ended::Web(seen);
        }
        Err(_frozen) => {}
    }
    Ended::Closed(whole)
}
