//! The keys of a request to Google's API that bear on its cost. It takes each key in two spellings.

use serde_json::{Map, Value};

use super::{
    Call,
    content::{Elsewhere, IMAGE_TOKENS},
    options::tier,
    request::{STANDARD, folded, whole_number},
};
use crate::text::clip;

pub const CONFIG: &str = "generationConfig";
pub const CAP: &str = "maxOutputTokens";
const OWN_TOOLS: [&str; 2] = ["functionDeclarations", "computerUse"];
const UNBOUNDED: [&str; 3] = ["cacheControl", "modelArmorConfig", "outputConfig"];
const UNBOUNDED_IN_CONFIG: [&str; 6] = [
    "audioTranscriptionConfig",
    "imageConfig",
    "modelConfig",
    "modelSelectionConfig",
    "routingConfig",
    "speechConfig",
];

/// The key as the object spells it.
pub fn spelling<'a>(mut keys: impl Iterator<Item = &'a String>, key: &str) -> Option<&'a String> {
    let key = folded(key);
    keys.find(|it| folded(it) == key)
}

fn get<'a>(object: &'a Value, key: &str) -> &'a Value {
    spelling(object.as_object().into_iter().flat_map(Map::keys), key)
        .map_or(&Value::Null, |it| &object[it])
}

/// A list of one may be written without its brackets.
fn each(value: &Value) -> &[Value] {
    match value {
        Value::Null => &[],
        Value::Array(all) => all,
        one => std::slice::from_ref(one),
    }
}

fn check_spellings(object: &Value) -> Result<(), String> {
    let keys = || object.as_object().into_iter().flat_map(Map::keys);
    let distinct = std::collections::BTreeSet::from_iter(keys().map(|it| folded(it)));
    match distinct.len() == keys().count() {
        true => Ok(()),
        false => Err("a key stands in two spellings in one object of its body".into()),
    }
}

impl Call {
    pub(super) fn read_googles(&mut self, body: &Value) -> Result<(), String> {
        let config = get(body, CONFIG);
        [body, config].into_iter().try_for_each(check_spellings)?;
        if !config.is_null() && !config.is_object() {
            return Err(format!("its {CONFIG} is not an object"));
        }
        // A cap of zero is no cap.
        self.asked_output = whole_number(get(config, CAP), CAP)?.filter(|it| *it > 0);
        self.choices =
            whole_number(get(config, "candidateCount"), "candidateCount")?.unwrap_or(1).max(1);
        let asked = get(body, "serviceTier");
        self.tier = match asked {
            Value::Null => Some(STANDARD.into()),
            _ => tier(self.endpoint, asked.as_str().ok_or("its serviceTier is not a name")?),
        };
        let requests = each(get(body, "requests")).iter().chain([body]);
        for request in requests {
            check_spellings(request)?;
            for key in ["contents", "content", "systemInstruction"] {
                each(get(request, key)).iter().try_for_each(|it| self.read_parts(it))?;
            }
        }
        if ["cachedContent", "continuationToken"].iter().any(|it| !get(body, it).is_null()) {
            self.content.refer(Elsewhere::Changing);
        }
        let tools = each(get(body, "tools")).iter().filter_map(Value::as_object).flatten();
        let is_own = |key: &str| OWN_TOOLS.iter().any(|own| folded(own) == folded(key));
        if let Some((key, _)) = { tools }.find(|(key, it)| !it.is_null() && !is_own(key)) {
            self.content.refuse(format!("the hosted tool {}", clip(key, 64)));
        }
        let is_text = |it: &Value| it.as_str().is_some_and(|it| it.eq_ignore_ascii_case("text"));
        let modalities = "responseModalities";
        let unbounded = (UNBOUNDED.into_iter().find(|it| !get(body, it).is_null()))
            .or(UNBOUNDED_IN_CONFIG.into_iter().find(|it| !get(config, it).is_null()))
            .or(Some(modalities).filter(|it| !each(get(config, it)).iter().all(is_text)));
        unbounded.inspect(|key| self.content.refuse(format!("what `{key}` asks for")));
        Ok(())
    }

    fn read_parts(&mut self, holder: &Value) -> Result<(), String> {
        check_spellings(holder)?;
        for part in each(get(holder, "parts")) {
            let (inline, file) = (get(part, "inlineData"), get(part, "fileData"));
            [part, inline, file].into_iter().try_for_each(check_spellings)?;
            for data in [inline, file].into_iter().filter(|it| !it.is_null()) {
                let kind = get(data, "mimeType").as_str().unwrap_or_default().to_lowercase();
                match kind.split('/').next().unwrap_or_default() {
                    "audio" | "video" => self.content.refuse("audio or video".into()),
                    _ if !file.is_null() => self.content.refer(Elsewhere::Changing),
                    "image" => self.content.added_tokens += IMAGE_TOKENS,
                    "text" => {}
                    _ => self.content.refer(Elsewhere::Fixed),
                }
            }
            Some(get(part, "functionResponse"))
                .filter(|it| !it.is_null())
                .map_or(Ok(()), |it| self.read_parts(it))?;
        }
        Ok(())
    }
}
