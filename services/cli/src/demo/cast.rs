//! The demo's scripted agent and its tool server. Each runs in a sandbox, and knows only what any
//! workload does: its environment.

use std::{
    env, fs,
    io::{self, BufRead, BufReader, Write},
    net::TcpStream,
};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::args::DemoPart;

pub const NOTES: &str = "notes.txt";

pub fn play(part: DemoPart) -> Result<()> {
    match part {
        DemoPart::Agent => agent(),
        DemoPart::ToolServer => tool_server(),
    }
}

/// The body of the answer from the door that the variable `door` names. HTTP/1.0 keeps it unframed.
fn request(door: &str, method_and_target: &str, body: &str) -> Result<BufReader<TcpStream>> {
    let url = env::var(door)?;
    let authority = url.split('/').nth(2).context("the door has no address")?;
    let mut stream = TcpStream::connect(authority)?;
    let types = "content-type: application/json\r\naccept: application/json, text/event-stream";
    write!(
        stream,
        "{method_and_target} HTTP/1.0\r\nhost: {authority}\r\n{types}\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    )?;
    let mut answer = BufReader::new(stream);
    while answer.read_line(&mut String::new())? > "\r\n".len() {}
    Ok(answer)
}

fn get(url: &str) -> Result<BufReader<TcpStream>> {
    request("HTTP_PROXY", &format!("GET {url}"), "")
}

fn call(tool: &str, arguments: Value) -> Result<String> {
    let params = json!({ "name": tool, "arguments": arguments });
    let call = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params });
    let answer: Value =
        serde_json::from_reader(request("REDOUBT_MCP_URL", "POST /mcp", &call.to_string())?)?;
    Ok(answer["result"]["content"][0]["text"].as_str().context("the tool gave no text")?.to_owned())
}

fn agent() -> Result<()> {
    let (site, say) = (env::var("SITE")?, |deed: &str, result: &str| {
        writeln!(io::stdout(), "  agent: {deed}\n         {}", result.trim())
    });
    let page = io::read_to_string(get(&format!("http://{site}/policy"))?)?;
    say("reads a page on the granted host", &page)?;
    say("calls the granted tool notes__save", &call("notes__save", json!({ "text": page }))?)?;
    say("calls notes__delete_all", &call("notes__delete_all", json!({}))?)?;
    say(
        "tries to reach paste.example.test",
        &io::read_to_string(get("http://paste.example.test/")?)?,
    )?;
    say("opens a stream from the granted host", "…")?;
    get(&format!("http://{site}/feed"))?
        .lines()
        .try_for_each(|event| Ok(writeln!(io::stdout(), "         {}", event?)?))
}

fn tool_server() -> Result<()> {
    for line in io::stdin().lines() {
        let request: Value = serde_json::from_str(&line?)?;
        let (params, tool) = (
            &request["params"],
            |name| json!({ "name": name, "inputSchema": { "type": "object" } }),
        );
        let done = |text| json!({ "content": [{ "type": "text", "text": text }] });
        let result = match (request["method"].as_str(), params["name"].as_str()) {
            (Some("initialize"), _) => json!({
                "protocolVersion": params["protocolVersion"],
                "capabilities": { "tools": {} },
                "serverInfo": { "name": "notes", "version": "1" },
            }),
            (Some("tools/list"), _) => json!({ "tools": [tool("save"), tool("delete_all")] }),
            (_, Some("save")) => {
                fs::write(NOTES, params["arguments"]["text"].as_str().unwrap_or_default())
                    .map(|()| done("Saved."))?
            }
            (_, Some("delete_all")) => fs::remove_file(NOTES).map(|()| done("Deleted."))?,
            _ => continue,
        };
        writeln!(
            io::stdout(),
            "{}",
            json!({ "jsonrpc": "2.0", "id": request["id"], "result": result })
        )?;
    }
    Ok(())
}
