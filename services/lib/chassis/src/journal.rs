//! An append-only file of JSON lines, each behind a checksum, under a line that names the format.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Seek, SeekFrom, Write},
    marker::PhantomData,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde::{Serialize, de::DeserializeOwned};

use crate::files;

const HEADER: &str = "redoubt journal 1\n";
const CHECKSUM_CHARS: usize = 16;
/// Room for a usual line.
const READ_BYTES: usize = 2048;

pub struct Journal<T> {
    path: PathBuf,
    file: File,
    /// Where the last whole line ends.
    length: u64,
    /// After a replacement that failed late. What was written to `file` would then be lost.
    is_unlinked: bool,
    entries: PhantomData<fn(T)>,
}

/// What a journal held when it was opened.
pub struct Contents<T> {
    pub entries: Vec<T>,
    /// The numbers of whole lines that could not be read.
    pub damaged: Vec<usize>,
}

impl<T: Serialize + DeserializeOwned> Journal<T> {
    pub fn open(path: &Path) -> Result<(Self, Contents<T>)> {
        let mut entries = Vec::new();
        let (journal, damaged) = Self::open_with(path, |_, entry| entries.push(entry))?;
        Ok((journal, Contents { entries, damaged }))
    }

    /// An unfinished last line is cut off: its writer never confirmed it.
    fn open_with(path: &Path, take: impl FnMut(u64, T)) -> Result<(Self, Vec<usize>)> {
        if !path.exists() {
            files::replace(path, HEADER)?;
        }
        let (damaged, length) = Self::scan(path, take)?;
        let file = File::options().append(true).open(path)?;
        file.set_len(length)?;
        Ok((
            Self { path: path.to_owned(), file, length, is_unlinked: false, entries: PhantomData },
            damaged,
        ))
    }

    /// Hands over each entry with its place in the file. Gives the numbers of the damaged lines, and where
    /// the last whole line ends. It changes nothing, so it may read a journal in use.
    pub fn scan(path: &Path, mut take: impl FnMut(u64, T)) -> Result<(Vec<usize>, u64)> {
        let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        let (mut file, mut line, mut damaged) = (BufReader::new(file), Vec::new(), Vec::new());
        let mut length = file.read_until(b'\n', &mut line)? as u64;
        ensure!(
            line == HEADER.as_bytes(),
            "{} does not start with {HEADER:?}: it is damaged, or from a newer Redoubt",
            path.display()
        );
        for number in 2.. {
            line.clear();
            file.read_until(b'\n', &mut line)?;
            if !line.ends_with(b"\n") {
                break;
            }
            match decode(&line) {
                Some(entry) => take(length, entry),
                None => damaged.push(number),
            }
            length += line.len() as u64;
        }
        Ok((damaged, length))
    }

    pub fn read(path: &Path) -> Result<(Contents<T>, u64)> {
        let mut entries = Vec::new();
        let (damaged, length) = Self::scan(path, |_, entry| entries.push(entry))?;
        Ok((Contents { entries, damaged }, length))
    }

    /// The entries at these places.
    pub fn read_at(path: &Path, places: &[u64]) -> Result<Vec<T>> {
        let mut file = BufReader::with_capacity(READ_BYTES, File::open(path)?);
        let read = |place: &u64| {
            let mut line = Vec::new();
            file.seek(SeekFrom::Start(*place))?;
            file.read_until(b'\n', &mut line)?;
            decode(&line).with_context(|| format!("{} is damaged at byte {place}", path.display()))
        };
        places.iter().map(read).collect()
    }

    /// The whole entries that have `text` in them.
    pub fn search(path: &Path, text: &str) -> io::Result<Vec<T>> {
        let (lines, text) =
            (BufReader::new(File::open(path)?).split(b'\n'), memchr::memmem::Finder::new(text));
        let lines = lines.map_while(Result::ok).filter(|line| text.find(line).is_some());
        Ok(lines.filter_map(|line| decode(&line)).collect())
    }

    pub fn open_whole(path: &Path) -> Result<(Self, Vec<T>)> {
        let mut entries = Vec::new();
        Ok((Self::open_whole_with(path, |_, entry| entries.push(entry))?, entries))
    }

    /// For a journal of orders, where skipping a line could lift a freeze.
    pub fn open_whole_with(path: &Path, take: impl FnMut(u64, T)) -> Result<Self> {
        let (journal, damaged) = Self::open_with(path, take)?;
        ensure!(
            damaged.is_empty(),
            "{} is damaged at lines {damaged:?}. Copy the file, delete those lines and start again: \
             the other services' journals hand back the orders that it then lacks",
            path.display()
        );
        Ok(journal)
    }

    /// Survives the process, but not yet the machine. Gives the length of its line.
    pub fn write(&mut self, entry: &T) -> io::Result<usize> {
        if self.is_unlinked {
            return Err(io::Error::other("the journal was not reopened; restart this service"));
        }
        let line = encode(entry)?;
        if let Err(error) = self.file.write_all(line.as_bytes()) {
            // A full disk leaves part of a line, which would spoil the next one.
            self.file.set_len(self.length)?;
            return Err(error);
        }
        self.length += line.len() as u64;
        Ok(line.len())
    }

    /// Writes the entries so that they survive the machine, and gives their places. After an error none of them is there.
    pub fn commit<'a>(&mut self, entries: impl IntoIterator<Item = &'a T>) -> io::Result<Vec<u64>>
    where
        T: 'a,
    {
        let before = self.length;
        let written = entries
            .into_iter()
            .map(|entry| self.write(entry).map(|bytes| self.length - bytes as u64))
            .collect::<io::Result<Vec<u64>>>()
            .and_then(|places| self.file.sync_data().map(|()| places));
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
        self.replace(format!("{HEADER}{lines}").as_bytes())
    }

    /// Drops every entry but those at these places, in one step. Gives their new places.
    pub fn retain(&mut self, places: &[u64]) -> Result<Vec<u64>> {
        ensure!(!self.is_unlinked, "{} was not reopened", self.path.display());
        let (mut text, mut moved) = (Vec::from(HEADER), Vec::new());
        let mut file = BufReader::with_capacity(READ_BYTES, File::open(&self.path)?);
        for place in places {
            moved.push(text.len() as u64);
            file.seek(SeekFrom::Start(*place))?;
            file.read_until(b'\n', &mut text)?;
        }
        self.replace(&text).map(|()| moved)
    }

    fn replace(&mut self, text: &[u8]) -> Result<()> {
        let opened = files::replace(&self.path, text)
            .and_then(|()| Ok(File::options().append(true).open(&self.path)?));
        self.is_unlinked = opened.is_err() && self.file.metadata().is_ok_and(|it| it.nlink() == 0);
        (self.file, self.length) = (opened?, text.len() as u64);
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
    use std::fs;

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
    fn what_is_retained_is_found_at_its_new_place_and_can_be_added_to() {
        let (_folder, path) = written(&[]);
        let mut journal = Journal::<String>::open(&path).unwrap().0;
        let places = journal.commit(&["first".into(), "second".into(), "third".into()]).unwrap();
        let mut moved = journal.retain(&places[1..]).unwrap();
        moved.extend(journal.commit(&["fourth".into()]).unwrap());
        assert_eq!(
            Journal::<String>::read_at(&path, &moved).unwrap(),
            ["second", "third", "fourth"]
        );
        assert_eq!(Journal::<String>::open_whole(&path).unwrap().1, ["second", "third", "fourth"]);
    }

    #[test]
    fn a_damaged_line_is_never_skipped_in_silence() {
        let (_folder, path) = written(&["first", "second"]);
        fs::write(&path, fs::read_to_string(&path).unwrap().replace("first", "fixst")).unwrap();
        assert_eq!(Journal::<String>::open(&path).unwrap().1.damaged, [2]);
        assert!(Journal::<String>::open_whole(&path).is_err());
    }
}
