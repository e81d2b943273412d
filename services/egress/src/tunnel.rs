//! A granted tunnel: bytes both ways, unseen but for the TLS server name.

use std::io::Cursor;

use redoubt_chassis::link::{Broken, pump};
use redoubt_gate::Outcome;
use redoubt_model::{host::Host, policy::Denial};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, split};

use crate::{
    hello,
    upstream::{Socket, Upstream},
};

enum Interrupted {
    ByClient,
    ByUpstream(std::io::Error),
    Refused(Denial),
}

/// `refuse` is told of a refusal before the client's side is cut. Says whether both ways ended in
/// good order.
pub async fn relay(
    mut client: impl AsyncRead + AsyncWrite + Unpin,
    (mut upstream, socket): (Upstream, Socket),
    host: &Host,
    refuse: impl AsyncFnOnce(Denial),
) -> bool {
    let Upstream { permit, tally } = &mut upstream;
    let both_ways = async {
        let ((mut from_client, to_client), (mut from_upstream, to_upstream)) =
            (split(&mut client), split(socket));
        let outward = async {
            let first = hello::read_checked(&mut from_client, host)
                .await
                .map_err(|_| Interrupted::ByClient)?;
            match pump(
                Cursor::new(first.map_err(Interrupted::Refused)?).chain(from_client),
                to_upstream,
            )
            .await
            {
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
        Err(_frozen) => {}
    }
    whole
}
