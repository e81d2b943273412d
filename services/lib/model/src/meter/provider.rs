//! The hosts that are known to bill for models.

use wildmatch::WildMatch;

use crate::host::Host;

pub(super) const OPENAI: &str = "openai";
pub(super) const ANTHROPIC: &str = "anthropic";
pub(super) const GEMINI: &str = "gemini";
pub(super) const AZURE: &str = "azure";
pub(super) const VERTEX: &str = "vertex_ai";
pub(super) const OPENROUTER: &str = "openrouter";

/// Each with the name that the price list gives it.
const HOSTS: [(&str, &str); 25] = [
    ("api.openai.com", OPENAI),
    ("api.anthropic.com", ANTHROPIC),
    ("generativelanguage.googleapis.com", GEMINI),
    ("aiplatform.googleapis.com", VERTEX),
    ("*.openai.azure.com", AZURE),
    ("*.cognitiveservices.azure.com", AZURE),
    ("*.services.ai.azure.com", AZURE),
    ("openrouter.ai", OPENROUTER),
    ("*.openrouter.ai", OPENROUTER),
    ("bedrock-runtime*.amazonaws.com", "bedrock"),
    ("api.cerebras.ai", "cerebras"),
    ("api.cohere.com", "cohere"),
    ("api.deepinfra.com", "deepinfra"),
    ("api.deepseek.com", "deepseek"),
    ("api.fireworks.ai", "fireworks_ai"),
    ("api.groq.com", "groq"),
    ("api.minimax.io", "minimax"),
    ("api.mistral.ai", "mistral"),
    ("codestral.mistral.ai", "mistral"),
    ("api.moonshot.ai", "moonshot"),
    ("api.moonshot.cn", "moonshot"),
    ("api.together.xyz", "together_ai"),
    ("api.together.ai", "together_ai"),
    ("api.x.ai", "xai"),
    ("api.z.ai", "zai"),
];
/// These keep their work in one region, and charge more for that.
const REGIONAL_HOSTS: [(&str, &str); 3] = [
    ("*.api.openai.com", OPENAI),
    ("*-aiplatform.googleapis.com", VERTEX),
    ("aiplatform.*.rep.googleapis.com", VERTEX),
];

/// Who is behind a host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Provider {
    /// `None` for a host that is not known.
    pub name: Option<&'static str>,
    pub is_regional: bool,
}

impl Provider {
    pub fn of(host: &Host) -> Self {
        let Host::Name(host) = host else { return Self::default() };
        let among = |all: &[(&str, &'static str)]| {
            all.iter().find(|it| WildMatch::new(it.0).matches(host)).map(|it| it.1)
        };
        let regional = among(&REGIONAL_HOSTS);
        Self { name: regional.or(among(&HOSTS)), is_regional: regional.is_some() }
    }

    /// Whether it is OpenAI's own API, and not one that only resembles it.
    pub(super) fn is_openai(self) -> bool {
        matches!(self.name, Some(OPENAI | AZURE))
    }

    pub(super) fn is_known(name: &str) -> bool {
        HOSTS.iter().any(|it| it.1 == name)
    }

    /// The three makers' models are listed by their bare names, and all others as PROVIDER/MODEL.
    pub(super) fn of_listed(name: &str) -> (&str, &str) {
        match name.split_once('/') {
            Some(parts) => parts,
            None if name.starts_with("claude") => (ANTHROPIC, name),
            None if name.starts_with("gem") => (GEMINI, name),
            None => (OPENAI, name),
        }
    }
}
