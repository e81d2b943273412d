//! What a request's messages and tools hold that their length does not account for.

use serde_json::Value;

use crate::text::clip;

/// A small picture can hold many tokens. No listed model counts more than this for one.
pub const IMAGE_TOKENS: u64 = 50_000;
/// Anthropic adds a prompt of its own for tools, and more for each tool that it defines.
pub const TOOL_PROMPT_TOKENS: u64 = 1000;
const TOOLSET_PROMPT_TOKENS: u64 = 10_000;
/// How the types of tools that the client runs itself start.
const OWN_TOOLS: [&str; 11] = [
    "function",
    "custom",
    "namespace",
    "local_shell",
    "apply_patch",
    "computer",
    "browser_toolset_",
    "bash_",
    "text_editor_",
    "memory_",
    "wait_",
];

/// Input that the body does not hold, or whose tokens do not follow from its bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Elsewhere {
    #[default]
    Nothing,
    /// A file or a stored item, which the provider can count beforehand.
    Fixed,
    /// A URL or a conversation, which could grow between a count and the call.
    Changing,
}

/// What is found among the messages and the tools.
#[derive(Debug, Default)]
pub struct Content {
    /// For pictures, and for the prompts that the provider adds.
    pub added_tokens: u64,
    /// The part of the body that is pictures, whose tokens do not go by their bytes.
    pub picture_bytes: u64,
    pub elsewhere: Elsewhere,
    /// The first thing whose cost has no bound.
    pub unpriceable: Option<String>,
    /// How many times the provider's web search is declared.
    pub searches: u64,
}

pub fn is_search(tool: &Value) -> bool {
    tool["type"].as_str().is_some_and(|it| it.starts_with("web_search"))
}

impl Content {
    pub fn refer(&mut self, elsewhere: Elsewhere) {
        self.elsewhere = self.elsewhere.max(elsewhere);
    }

    pub fn refuse(&mut self, what: String) {
        self.unpriceable.get_or_insert(what);
    }

    /// A list of messages or of input items.
    pub fn read_items(&mut self, items: &Value) {
        let is_bare_id =
            |it: &Value| it["type"].is_null() && !it["id"].is_null() && it["content"].is_null();
        if items.as_array().is_some_and(|all| all.iter().any(is_bare_id)) {
            self.refer(Elsewhere::Fixed);
        }
        self.read(items);
    }

    fn add_picture(&mut self, data: Option<&str>) {
        self.added_tokens += IMAGE_TOKENS;
        self.picture_bytes += data.map_or(0, |data| data.len() as u64);
    }

    fn read(&mut self, value: &Value) {
        let part = match value {
            Value::Array(items) => return items.iter().for_each(|item| self.read(item)),
            Value::Object(part) => part,
            _ => return,
        };
        let (picture, source) = (&value["image_url"], &value["source"]["type"]);
        let inline = picture
            .as_str()
            .or(picture["url"].as_str())
            .filter(|url| url.starts_with("data:image/"));
        let has = |key: &str| value[key].is_string() || value[key].get(0).is_some();
        match value["type"].as_str().unwrap_or_default() {
            // What a model wrote for a tool is only text, whatever it looks like.
            "tool_use" | "server_tool_use" => return,
            "image" if source == "base64" => self.add_picture(value["source"]["data"].as_str()),
            "image_url" | "input_image" | "computer_screenshot" if inline.is_some() => {
                self.add_picture(inline)
            }
            "document" if source == "text" || source == "content" => {}
            // A summary or a thought that is sent back is longer sealed than it is in tokens.
            "compaction" | "context_compaction" | "reasoning"
                if has("encrypted_content") || has("content") || value["id"].is_null() => {}
            // A file's tokens do not follow from its bytes, even when it is in the body.
            "image"
            | "image_url"
            | "input_image"
            | "computer_screenshot"
            | "document"
            | "file"
            | "input_file"
            | "item_reference"
            | "compaction"
            | "reasoning" => {
                let is_url = source == "url" || !picture.is_null() || has("file_url");
                self.refer(if is_url { Elsewhere::Changing } else { Elsewhere::Fixed })
            }
            kind @ ("input_audio"
            | "audio_url"
            | "video_url"
            | "input_video"
            | "input_video_reference") => self.refuse(format!("content of the type {kind}")),
            // A tool's schema is not content, whatever it looks like.
            "additional_tools"
            | "tool_search_output"
            | "tool_definition"
            | "configuration_update" => {
                let tools = &value["tools"];
                self.added_tokens += 2 * TOOL_PROMPT_TOKENS;
                return [tools, &tools["add"], &tools["replace"], &value["definition"]]
                    .into_iter()
                    .for_each(|it| self.read_tools(it));
            }
            _ => {}
        }
        if !value["file_id"].is_null() {
            self.refer(Elsewhere::Fixed);
        }
        part.values().for_each(|inner| self.read(inner));
    }

    pub fn read_tools(&mut self, tools: &Value) {
        if let Some(all) = tools.as_array() {
            return all.iter().for_each(|it| self.read_tools(it));
        }
        let Some(kind) = tools["type"].as_str() else { return };
        let is_own = match kind {
            "shell" => tools["environment"]["type"] == "local",
            "tool_search" => tools["execution"] == "client",
            _ => OWN_TOOLS.iter().any(|own| kind.starts_with(own)),
        };
        if kind.contains("_toolset_") {
            self.added_tokens += TOOLSET_PROMPT_TOKENS;
        }
        if is_own {
            self.read_tools(&tools["tools"]);
        } else if is_search(tools) && tools["return_token_budget"] != "unlimited" {
            self.searches += 1;
        } else {
            self.refuse(format!("the hosted tool {}", clip(kind, 64)));
        }
    }
}
