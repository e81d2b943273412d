//! What a request holds or asks for that its length does not account for.

use serde_json::{Value, json};

use crate::text::clip;

/// Keys that have the provider do, and bill, more than one pass of the named model.
pub const EXTRAS: [&str; 8] = [
    "web_search_options",
    "mcp_servers",
    "container",
    "audio",
    "image",
    "fallbacks",
    "compaction",
    "billing_policy",
];
/// Keys that choose a dearer service, unless they say one of `PLAIN`.
pub const TIERS: [&str; 3] = ["service_tier", "speed", "inference_geo"];
const PLAIN: [&str; 6] = ["auto", "default", "flex", "standard", "standard_only", "global"];
/// How the types of tools that the client runs itself start.
const OWN_TOOLS: [&str; 10] = [
    "function",
    "custom",
    "namespace",
    "local_shell",
    "apply_patch",
    "computer",
    "bash_",
    "text_editor_",
    "memory_",
    "wait_",
];

/// What is found among the messages.
#[derive(Default)]
pub struct Content {
    pub images: u64,
    pub refers: bool,
    pub unpriceable: Option<String>,
    /// Tools that are declared among the messages.
    pub tools: u64,
}

impl Content {
    pub fn search(&mut self, value: &Value) {
        match value {
            Value::Array(items) => items.iter().for_each(|item| self.search(item)),
            Value::Object(part) => {
                let is_inline =
                    |url: &Value| url.as_str().is_some_and(|it| it.starts_with("data:"));
                let (picture, source) = (&value["image_url"], &value["source"]["type"]);
                match value["type"].as_str().unwrap_or_default() {
                    // What a model wrote for a tool is only text, whatever it looks like.
                    "tool_use" => return,
                    "image" if source == "base64" => self.images += 1,
                    "image_url" | "input_image" | "computer_screenshot"
                        if is_inline(picture) || is_inline(&picture["url"]) =>
                    {
                        self.images += 1
                    }
                    "document" if source == "text" || source == "content" => {}
                    // A file's tokens do not follow from its bytes, even when it is in the body.
                    "image"
                    | "image_url"
                    | "input_image"
                    | "computer_screenshot"
                    | "document"
                    | "file"
                    | "input_file"
                    | "item_reference"
                    | "compaction" => self.refers = true,
                    "reasoning" => self.refers |= value["encrypted_content"].is_null(),
                    "input_audio" | "compaction_trigger" => {
                        self.unpriceable = Some(format!("content of the type {}", value["type"]))
                    }
                    // A tool's schema is not content, whatever it looks like.
                    "additional_tools" | "tool_search_output" | "tool_definition" => {
                        self.tools += 1;
                        self.unpriceable = self
                            .unpriceable
                            .take()
                            .or(hosted(&value["tools"]))
                            .or(hosted(&value["definition"]));
                        return;
                    }
                    "" => {
                        self.refers |= part.contains_key("id")
                            && !part.contains_key("content")
                            && !part.contains_key("function")
                    }
                    _ => {}
                }
                self.refers |= !value["file_id"].is_null();
                part.values().for_each(|inner| self.search(inner));
            }
            _ => {}
        }
    }
}

/// The first of these tools that the provider would run itself.
pub fn hosted(tools: &Value) -> Option<String> {
    if let Some(all) = tools.as_array() {
        return all.iter().find_map(hosted);
    }
    let kind = tools["type"].as_str()?;
    let is_own = match kind {
        "shell" => tools["environment"]["type"] == "local",
        "tool_search" => tools["execution"] == "client",
        _ => OWN_TOOLS.iter().any(|own| kind.starts_with(own)),
    };
    if is_own {
        hosted(&tools["tools"])
    } else {
        Some(format!("the hosted tool {}", clip(kind, 64)))
    }
}

pub fn extra(body: &Value) -> Option<String> {
    let is_given = |key: &&str| !body[*key].is_null() && body[*key] != json!([]);
    let is_dearer = |key: &&str| is_given(key) && !PLAIN.iter().any(|it| body[*key] == *it);
    let compacts = body["context_management"].to_string().contains("compact");
    let key = EXTRAS.into_iter().find(is_given).or(TIERS.into_iter().find(is_dearer));
    key.or(compacts.then_some("context_management")).map(|key| format!("what `{key}` asks for"))
}
