//! Keeps credentials out of diffs and digests, and placeholders out of the workspace.

use std::{
    collections::BTreeSet,
    fs::File,
    io,
    path::{Path, PathBuf},
};

use redoubt_init::protocol::GuardPlan;
use redoubt_workspace::{
    Class, Rules, detect,
    mask::{self, Format},
    tree::{self, Version},
};
use rustix::fs::OFlags;

pub struct Masks {
    pub rules: Rules,
    /// With nothing lifted by `read`, which is for the run alone.
    strict: Rules,
    /// Those that the run is known to have been shown with placeholders.
    known: BTreeSet<PathBuf>,
}

/// A file of the host's that has credentials.
pub struct Masked {
    pub format: Format,
    pub real: Vec<u8>,
    pub text: Vec<u8>,
}

impl Masks {
    pub fn new(plan: &GuardPlan, known: impl IntoIterator<Item = PathBuf>) -> Self {
        let strict = GuardPlan { unmasked: Vec::new(), ..plan.clone() }.rules();
        Self { rules: plan.rules(), strict, known: known.into_iter().collect() }
    }

    fn by_path(&self, path: &Path) -> Option<Format> {
        detect::by_path(&self.strict, path, &self.strict.classify(path))
    }

    /// What was at `path` and what came to be there, as a person or the ledger may have them.
    pub fn for_people(&self, path: &Path, sides: [Option<Version>; 2]) -> [Option<Version>; 2] {
        let texts = sides.each_ref().map(|it| it.as_ref().and_then(Version::small));
        let name = path.file_name().unwrap_or_default();
        let is_a_key = texts.iter().flatten().any(|text| detect::is_a_key(name, text));
        // As an editor's copy of a `.env` has.
        let has_settings = || {
            self.known.contains(path)
                || texts[0]
                    .as_ref()
                    .is_some_and(|it| !it.is_empty() && mask::looks_like_settings(it))
        };
        let format = (self.by_path(path))
            .or(is_a_key.then_some(Format::Whole))
            .or_else(|| has_settings().then_some(Format::Lines));
        let mut texts = texts.into_iter();
        sides.map(|side| match (texts.next().flatten(), format) {
            (Some(text), Some(format)) => side.map(|it| it.with(format.mask(&text).into_owned())),
            (Some(text), None) => side.map(|it| it.with(text)),
            (None, _) => side,
        })
    }

    /// What a run is shown in place of the host's regular file, if not the file itself.
    pub fn for_a_run(&self, path: &Path, class: &Class) -> io::Result<Option<Masked>> {
        let file = File::from(tree::open(path, OFlags::RDONLY)?);
        let by_name = detect::format_of(&self.rules, path, class, &file)?;
        let Some(format) = by_name.or(self.known.contains(path).then_some(Format::Lines)) else {
            return Ok(None);
        };
        let real = detect::read_at(&file, 0, mask::MAX_BYTES + 1)?;
        let text = detect::masked(format, path, class, &real);
        Ok(text.map(|text| Masked { format: format.for_content(&real), real, text }))
    }
}

impl Masked {
    /// Whether the run's `edited` has the place of every credential in it.
    pub fn is_kept_by(&self, edited: Option<&Version>) -> bool {
        edited.and_then(Version::small).is_some_and(|text| match self.format {
            Format::Whole => text == self.text,
            Format::Lines => mask::restore(&text, &self.real).has_all,
        })
    }

    /// What is to be written for the run's `edited`, in place of `present`. `None` if a placeholder would
    /// take the place of a credential.
    pub fn restored(&self, edited: &Version, present: &Version) -> Option<Version> {
        let Some(text) = edited.small() else { return Some(edited.clone()) };
        if self.format == Format::Whole {
            let has_placeholder = String::from_utf8_lossy(&text).contains(mask::PLACEHOLDER);
            return match text == self.text {
                true => Some(Version { mode: edited.mode, content: present.content.clone() }),
                false => (!has_placeholder).then(|| edited.clone()),
            };
        }
        let restored = mask::restore(&text, &self.real);
        (restored.has_all || !restored.has_placeholder).then(|| edited.with(restored.bytes))
    }
}
