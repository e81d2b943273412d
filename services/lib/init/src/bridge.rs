//! For programs that can start a command but cannot use a door themselves. These run as the workload,
//! with no more right than it has.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{Ipv4Addr, Shutdown, TcpStream},
    thread,
};

use anyhow::{Context, Result, bail};
use redoubt_init::protocol::{EGRESS_PORT, GATEWAY_PORT};

const MAX_HEAD_BYTES: u64 = 16 << 10;

/// A stdio MCP server that is the gateway.
pub fn mcp() -> Result<()> {
    join(
        GATEWAY_PORT,
        "GET /mcp HTTP/1.1\r\nhost: localhost\r\nconnection: upgrade\r\nupgrade: mcp-stdio\r\n\r\n",
        "101",
    )
}

/// For ssh's `ProxyCommand`.
pub fn connect(host: &str, port: &str) -> Result<()> {
    let host = if host.contains(':') { format!("[{host}]") } else { host.to_owned() };
    join(
        EGRESS_PORT,
        &format!("CONNECT {host}:{port} HTTP/1.1\r\nhost: {host}:{port}\r\n\r\n"),
        "200",
    )
}

fn copy(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(()),
            length => to.write_all(&buffer[..length]).and_then(|()| to.flush())?,
        }
    }
}

fn join(port: u16, request: &str, expected: &str) -> Result<()> {
    let mut door = TcpStream::connect((Ipv4Addr::LOCALHOST, port))
        .context("this works only inside a sandbox")?;
    door.set_nodelay(true)?;
    door.write_all(request.as_bytes())?;
    let (mut answer, mut head) = (BufReader::new(door.try_clone()?), String::new());
    let mut limited = (&mut answer).take(MAX_HEAD_BYTES);
    while limited.read_line(&mut head)? > 2 {}
    if head.split(' ').nth(1) != Some(expected) {
        let mut reason = String::new();
        limited.read_line(&mut reason)?;
        bail!("{}", reason.trim());
    }
    thread::Builder::new().spawn(move || {
        let _ = copy(io::stdin(), &door);
        door.shutdown(Shutdown::Write)
    })?;
    copy(answer, io::stdout()).context("the door has closed")
}
