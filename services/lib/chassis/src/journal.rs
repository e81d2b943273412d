//! An append-only file of JSON lines, each behind a checksum, under a line that names the format.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, Write},
    marker::PhantomData,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde::{Serialize, de::DeserializeOwned};

use crate::files;

const HEADER: &str = "redoubt journal 1\n";
const CHECKSUM_CHARS: usize = 16;

pub struct Journal<T> {
    path: PathBuf,
    file: File,
    /// Where the last whole line ends.
    length: u64,
    entries: PhantomData<fn(T)>,
}

/// What a journal held when it was opened.
pub struct Contents<T> {
    pub entries: Vec<T>,
    /// The numbers of whole lines that could not be read.
    pub damaged: Vec<usize>,
}

impl<T: Serialize + DeserializeOwned> Journal<T> {
    /// An unfinished last line is cut off: its writer never confirmed it.
    pub fn open(path: &Path) -> Result<(Self, Contents<T>)> {
        if !path.exists() {
            files::replace(path, HEADER)?;
        }
        let (contents, length) = Self::read(path)?;
        let file = File::options().append(true).open(path)?;
        file.set_len(length as u64)?;
        Ok((
            Self { path: path.to_owned(), file, length: length as u64, entries: PhantomData },
            contents,
        ))
    }

    /// Changes nothing, so it may read a journal in use. Also gives where the last whole line ends.
    pub fn read(path: &Path) -> Result<(Contents<T>, usize)> {
        let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let body = bytes.strip_prefix(HEADER.as_bytes()).with_context(|| {
            format!(
                "{} does not start with {HEADER:?}: it is damaged, or from a newer Redoubt",
                path.display()
            )
        })?;
        let mut contents = Contents { entries: Vec::new(), damaged: Vec::new() };
        let mut length = HEADER.len();
        let lines =
            body.split_inclusive(|byte| *byte == b'\n').filter(|line| line.ends_with(b"\n"));
        for (number, line) in (2..).zip(lines) {
            length += line.len();
            match decode(line) {
                Some(entry) => contents.entries.push(entry),
                None => contents.damaged.push(number),
            }
        }
        Ok((contents, length))
    }

    /// The whole entries that have `text` in them.
    pub fn search(path: &Path, text: &str) -> io::Result<Vec<T>> {
        let (lines, text) =
            (BufReader::new(File::open(path)?).split(b'\n'), memchr::memmem::Finder::new(text));
        let lines = lines.map_while(Result::ok).filter(|line| text.find(line).is_some());
        Ok(lines.filter_map(|line| decode(&line)).collect())
    }

    /// For a journal of orders, where skipping a line could lift a freeze.
    pub fn open_whole(path: &Path) -> Result<(Self, Vec<T>)> {
        let (journal, Contents { entries, damaged }) = Self::open(path)?;
        ensure!(
            damaged.is_empty(),
            "{} is damaged at lines {damaged:?}. Copy the file, delete those lines and start again: \
             the other services' journals hand back the orders that it then lacks",
            path.display()
        );
        Ok((journal, entries))
    }

    /// Survives the process, but not yet the machine. Gives the length of its line.
    pub fn write(&mut self, entry: &T) -> io::Result<usize> {
        let line = encode(entry)?;
        if let Err(error) = self.file.write_all(line.as_bytes()) {
            // A full disk leaves part of a line, which would spoil the next one.
            self.file.set_len(self.length)?;
            return Err(error);
        }
        self.length += line.len() as u64;
        Ok(line.len())
    }

    /// Writes the entries so that they survive the machine. After an error none of them is there.
    pub fn commit<'a>(&mut self, entries: impl IntoIterator<Item = &'a T>) -> io::Result<()>
    where
        T: 'a,
    {
        let before = self.length;
        let written = entries
            .into_iter()
            .try_for_each(|entry| self.write(entry).map(drop))
            .and_then(|()| self.file.sync_data());
        if written.is_err() {
            self.file.set_len(before)?;
            self.length = before;
        }
        written
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    pub fn bytes(&self) -> u64 {
        self.length
    }

    /// Replaces every entry, in one step.
    pub fn rewrite<'a>(&mut self, entries: impl Iterator<Item = &'a T>) -> Result<()>
    where
        T: 'a,
    {
        let lines = entries.map(encode).collect::<io::Result<String>>()?;
        files::replace(&self.path, format!("{HEADER}{lines}"))?;
        self.file = File::options().append(true).open(&self.path)?;
        self.length = (HEADER.len() + lines.len()) as u64;
        Ok(())
    }
}

fn encode(entry: &impl Serialize) -> io::Result<String> {
    let json = serde_json::to_string(entry)?;
    Ok(format!("{} {json}\n", &redoubt_model::digest(&json)[..CHECKSUM_CHARS]))
}

fn decode<T: DeserializeOwned>(line: &[u8]) -> Option<T> {
    let (checksum, json) = str::from_utf8(line).ok()?.trim_end().split_once(' ')?;
    (redoubt_model::digest(json)[..CHECKSUM_CHARS] == *checksum)
        .then(|| serde_json::from_str(json).ok())?
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(entries: &[&str]) -> (tempfile::TempDir, PathBuf) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("journal");
        let (mut journal, _) = Journal::<String>::open(&path).unwrap();
        entries.iter().for_each(|entry| _ = journal.write(&entry.to_string()).unwrap());
        (folder, path)
    }

    #[test]
    fn a_write_torn_at_any_byte_loses_only_itself() {
        let (_folder, path) = written(&["first", "second"]);
        let whole = fs::read(&path).unwrap();
        for cut in 1..=encode(&"second").unwrap().len() {
            fs::write(&path, &whole[..whole.len() - cut]).unwrap();
            let (mut journal, entries) = Journal::<String>::open_whole(&path).unwrap();
            assert_eq!(entries, ["first"]);
            journal.write(&"third".into()).unwrap();
            assert_eq!(Journal::<String>::open_whole(&path).unwrap().1, ["first", "third"]);
        }
    }

    #[test]
    fn a_damaged_line_is_never_skipped_in_silence() {
        let (_folder, path) = written(&["first", "second"]);
        fs::write(&path, fs::read_to_string(&path).unwrap().replace("first", "fixst")).unwrap();
        assert_eq!(Journal::<String>::open(&path).unwrap().1.damaged, [2]);
        assert!(Journal::<String>::open_whole(&path).is_err());
    }
}
