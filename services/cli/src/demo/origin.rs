//! The demo's web site, on loopback: one page, and a stream that reports when it is cut.

use std::{io, time::Duration};

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    sync::watch,
};

const EVENTS_BEFORE_THE_FREEZE: u32 = 4;
const MAX_EVENTS: u32 = 300;

#[derive(Clone, Copy, Default)]
struct Progress {
    events: u32,
    cut: bool,
}

pub struct Origin {
    pub port: u16,
    progress: watch::Receiver<Progress>,
}

impl Origin {
    pub async fn start() -> io::Result<Self> {
        let (listener, (report, progress)) =
            (TcpListener::bind("127.0.0.1:0").await?, watch::channel(Progress::default()));
        let port = listener.local_addr()?.port();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(answer(client, report.clone()));
            }
        });
        Ok(Self { port, progress })
    }

    pub async fn streaming(&mut self) {
        let _ =
            self.progress.wait_for(|progress| progress.events >= EVENTS_BEFORE_THE_FREEZE).await;
    }

    /// How many events it had sent.
    pub async fn cut(&mut self) -> u32 {
        self.progress.wait_for(|progress| progress.cut).await.map_or(0, |progress| progress.events)
    }
}

async fn answer(client: TcpStream, report: watch::Sender<Progress>) -> io::Result<()> {
    let (mut client, mut head) = (BufReader::new(client), String::new());
    while client.read_line(&mut head).await? > "\r\n".len() {}
    client.write_all(b"HTTP/1.0 200 OK\r\n\r\n").await?;
    if !head.starts_with("GET /feed") {
        return client.write_all(b"Refunds take five days.\n").await;
    }
    for event in 1..=MAX_EVENTS {
        if client.write_all(format!("event {event}\n").as_bytes()).await.is_err() {
            report.send_modify(|progress| progress.cut = true);
            break;
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
        report.send_modify(|progress| progress.events = event);
    }
    Ok(())
}
