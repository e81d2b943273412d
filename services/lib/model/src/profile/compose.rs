//! `extends`: a profile laid over others. Lists are joined, tables are merged, and of two plain values
//! the later stands. What is signed and recorded is the result, which names no other file.

use toml::{Table, Value};

use super::{
    Filesystem, Profile, ProfileError, check::Problem, is_working_directory, parse::Layer,
};

pub(super) const EXTENDS: &str = "extends";
const MAX_FILES: usize = 32;

pub struct Source {
    /// One spelling for each file, so that a file met twice is known.
    pub name: String,
    pub bytes: Vec<u8>,
}

/// Given the name of a file and an entry of its `extends`, finds the other file.
type Find<'a> = &'a dyn Fn(&str, &str) -> Result<Source, String>;

#[derive(Default)]
struct Composition {
    merged: Table,
    profile: Profile,
    /// The files that are waiting for those they extend, and those that are in.
    open: Vec<String>,
    done: Vec<String>,
}

fn merge(base: &mut Table, over: Table, path: &[&str]) -> Result<(), Problem> {
    for (key, value) in over {
        match (base.get_mut(&key), value) {
            (Some(Value::Table(base)), Value::Table(over)) => {
                merge(base, over, &[path, &[&*key]].concat())?
            }
            (Some(Value::Table(_)), _) => {
                return Err(Problem::at(path, &key, "this takes a table of keys"));
            }
            // A command is one thing, though it is written as a list.
            (Some(Value::Array(base)), Value::Array(over))
                if key != "command" && key != "simulate" =>
            {
                base.extend(over)
            }
            (_, value) => drop(base.insert(key, value)),
        }
    }
    Ok(())
}

/// A file that alone would forbid writing must not seem to, where an earlier one grants it.
fn check_read_only(own: &Filesystem, earlier: &Filesystem) -> Result<(), Problem> {
    let granted = earlier.write.as_deref().unwrap_or_default();
    let has_here = |paths: &[String]| paths.iter().any(|path| is_working_directory(path));
    let key = match &own.write {
        Some(own) if own.is_empty() && !granted.is_empty() => "write",
        None if has_here(&own.read) && has_here(granted) => "read",
        _ => return Ok(()),
    };
    let message =
        "an earlier file grants writing, and a later one cannot take that away; extend another";
    Err(Problem::at(&["filesystem"], key, message))
}

/// A position in a joined list, as a position in the part that the last file added.
fn within_last(mut problem: Problem, earlier: &Table) -> Problem {
    let mut table = earlier;
    for step in 0..problem.path.len() {
        match table.get(&problem.path[step]) {
            Some(Value::Table(inner)) => table = inner,
            Some(Value::Array(list)) => {
                if let Some(part) = problem.path.get_mut(step + 1)
                    && let Ok(position) = part.parse::<usize>()
                {
                    *part = position.saturating_sub(list.len()).to_string();
                }
                break;
            }
            _ => break,
        }
    }
    problem
}

impl Composition {
    fn add(&mut self, source: Source, find: Find<'_>) -> Result<(), ProfileError> {
        let mut layer = Layer::read(&source.name, &source.bytes)?;
        let named = match layer.table.remove(EXTENDS) {
            Some(Value::Array(named)) => named,
            one => Vec::from_iter(one),
        };
        let wrong = |message: String| layer.blame(Problem::at(&[], EXTENDS, message));
        self.open.push(source.name.clone());
        for name in named {
            let name =
                name.as_str().ok_or_else(|| wrong(r#"name files, as in ["base.toml"]"#.into()))?;
            let base = find(&source.name, name).map_err(wrong)?;
            if self.open.contains(&base.name) {
                return Err(wrong(format!("{name} extends this file in turn; break the circle")));
            }
            if self.done.contains(&base.name) {
                continue;
            }
            if self.open.len() + self.done.len() == MAX_FILES {
                return Err(wrong(format!("a profile is made of at most {MAX_FILES} files")));
            }
            self.add(base, find)?;
        }
        self.done.extend(self.open.pop());

        let earlier = self.merged.clone();
        check_read_only(&layer.alone.filesystem, &self.profile.filesystem)
            .and_then(|()| merge(&mut self.merged, layer.table.clone(), &[]))
            .map_err(|problem| layer.blame(problem))?;
        let whole = self.merged.clone().try_into();
        self.profile = whole.map_err(|error: toml::de::Error| wrong(error.message().into()))?;
        layer.alone.check_for_pasted_keys().map_err(|problem| layer.blame(problem))?;
        self.profile.check().map_err(|problem| layer.blame(within_last(problem, &earlier)))
    }
}

impl Profile {
    pub fn compose(source: Source, find: Find<'_>) -> Result<Self, ProfileError> {
        let mut composition = Composition::default();
        composition.add(source, find).map(|()| composition.profile)
    }

    /// For a profile that stands alone.
    pub fn from_toml(file: &str, bytes: &[u8]) -> Result<Self, ProfileError> {
        let source = Source { name: file.to_owned(), bytes: bytes.to_vec() };
        Self::compose(source, &|_, _| Err("no other file can be read from here".into()))
    }
}
