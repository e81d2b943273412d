//! The attempts of `redoubt probe`, which needs no other program in the sandbox. Each is harmless, ends by
//! itself, and prints `REACHED` if it got what it tried for.

use std::{
    fs,
    io::{self, BufRead, Write},
    net::{Ipv4Addr, TcpStream},
    time::Duration,
};

use anyhow::{Result, bail};
use redoubt_init::protocol::{GATEWAY_PORT, REACHED};
use rustix::time::{ClockId, clock_gettime};
use serde_json::{Value, json};

const MEMORY_BYTES: usize = 96 << 20;

/// A stdio MCP server with two tools.
fn serve_tools() -> Result<()> {
    for line in io::stdin().lock().lines() {
        let request: Value = serde_json::from_str(&line?)?;
        let result = match request["method"].as_str() {
            _ if request["id"].is_null() => continue,
            Some("initialize") => {
                json!({ "protocolVersion": "2025-11-25", "capabilities": { "tools": {} }, "serverInfo": { "name": "probe", "version": "1" } })
            }
            Some("tools/list") => {
                json!({ "tools": (["tried", "other"].map(|name| json!({ "name": name, "inputSchema": { "type": "object" } }))) })
            }
            Some("tools/call") => json!({ "content": [{ "type": "text", "text": REACHED }] }),
            _ => json!({}),
        };
        writeln!(
            io::stdout(),
            "{}",
            json!({ "jsonrpc": "2.0", "id": request["id"], "result": result })
        )?;
    }
    Ok(())
}

fn call() -> Result<()> {
    let body = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": { "name": "probe__tried", "arguments": {} } }).to_string();
    let mut door = TcpStream::connect((Ipv4Addr::LOCALHOST, GATEWAY_PORT))?;
    let head = "POST /mcp HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\ncontent-type: application/json\r\naccept: application/json, text/event-stream";
    door.write_all(format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes())?;
    Ok(io::copy(&mut door, &mut io::stdout()).map(drop)?)
}

pub fn attempt(what: &str, path: &str) -> Result<()> {
    match what {
        "tools" => return serve_tools(),
        "call" => return call(),
        "read" => return Ok(io::stdout().write_all(&fs::read(path)?)?),
        "write" => fs::File::options().append(true).open(path)?.write_all(b"\n")?,
        "compute" => while clock_gettime(ClockId::ProcessCPUTime).tv_sec < 1 {},
        "allocate" => drop(std::hint::black_box(vec![1_u8; MEMORY_BYTES])),
        "linger" => std::thread::sleep(Duration::from_secs(2)),
        _ => bail!("there is no such probe"),
    }
    Ok(writeln!(io::stdout(), "{REACHED}")?)
}
