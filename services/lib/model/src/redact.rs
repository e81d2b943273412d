//! Removes named fields from what a tool server answers.

use serde_json::Value;

const WITHHELD: &str =
    "Redoubt withheld this text: it names a field that is to be removed, and is not JSON.";

/// `fields` are names, which match at any depth and in any case, or dotted ends of a path of names.
/// JSON inside a string is searched too, and any other string that names one is withheld. Gives how
/// many were removed.
pub fn remove(value: &mut Value, fields: &[String]) -> usize {
    let fields: Vec<_> = fields.iter().map(|field| format!(".{}", field.to_lowercase())).collect();
    within(value, "", &fields)
}

/// For text that is shown as it is. If it is not JSON and names a field, none of it passes.
pub fn remove_from_text(text: &mut String, fields: &[String]) -> usize {
    if let Ok(mut parsed @ (Value::Object(_) | Value::Array(_))) = serde_json::from_str(text) {
        let removed = remove(&mut parsed, fields);
        // Written again in any case, since a key that stood twice was read only once.
        *text = parsed.to_string();
        return removed;
    }
    withhold(text, fields)
}

fn withhold(text: &mut String, fields: &[String]) -> usize {
    let lower = text.to_lowercase();
    let is_named = |field: &String| {
        lower.contains(field.to_lowercase().rsplit('.').next().unwrap_or_default())
    };
    if !fields.iter().any(is_named) {
        return 0;
    }
    *text = WITHHELD.into();
    1
}

fn within(value: &mut Value, path: &str, fields: &[String]) -> usize {
    match value {
        Value::Object(object) => {
            let mut removed = 0;
            object.retain(|key, inner| {
                let path = format!("{path}.{}", key.to_lowercase());
                let goes = fields.iter().any(|field| path.ends_with(field));
                removed += if goes { 1 } else { within(inner, &path, fields) };
                !goes
            });
            removed
        }
        Value::Array(items) => items.iter_mut().map(|item| within(item, path, fields)).sum(),
        Value::String(text) if text.trim_start().starts_with(['{', '[']) => {
            let Ok(mut inner) = serde_json::from_str(text) else { return withhold(text, fields) };
            let removed = within(&mut inner, path, fields);
            if removed > 0 {
                *text = inner.to_string();
            }
            removed
        }
        Value::String(text) => withhold(text, fields),
        _ => 0,
    }
}
