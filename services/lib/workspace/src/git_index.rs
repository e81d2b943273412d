//! Reads what git's index has staged, without running git.

use std::{
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use sha1::Digest as _;
use sha2::Digest as _;

use crate::tree::read_start;

const MAX_BYTES: u64 = 256 << 20;
/// Times, device, inode, mode, owner, group and size.
const STAT_BYTES: usize = 40;
const MODE_AT: usize = 24;
const EXTENDED: u16 = 0x4000;
const NAME_LENGTH: u16 = 0xfff;

/// Calls `each` with every entry's path, stat and object id. `None` if it is no index with such ids.
fn entries(index: &[u8], id_bytes: usize, mut each: impl FnMut(&[u8], &[u8], &[u8])) -> Option<()> {
    let number = |at: usize| Some(u32::from_be_bytes(index.get(at..at + 4)?.try_into().ok()?));
    let (is_compressed, count) = (number(4)? == 4, number(8)?);
    let (mut rest, mut path) = (index.strip_prefix(b"DIRC")?.get(8..)?, Vec::new());
    for _ in 0..count {
        let mut at = STAT_BYTES + id_bytes;
        let flags = u16::from_be_bytes(rest.get(at..at + 2)?.try_into().ok()?);
        at += if flags & EXTENDED == 0 { 2 } else { 4 };
        // Version 4 says how much of the path before to drop.
        let mut dropped = if is_compressed { 0 } else { path.len() };
        while is_compressed && at < rest.len() {
            let byte = rest[at];
            at += 1;
            dropped = dropped.checked_mul(128)?.checked_add(usize::from(byte & 0x7f))?;
            if byte < 0x80 {
                break;
            }
            dropped = dropped.checked_add(1)?;
        }
        let length = rest.get(at..)?.iter().position(|byte| *byte == 0)?;
        path.truncate(path.len().checked_sub(dropped)?);
        path.extend(&rest[at..at + length]);
        if usize::from(flags & NAME_LENGTH) != path.len().min(NAME_LENGTH.into()) {
            return None;
        }
        each(&path, &rest[..STAT_BYTES], &rest[STAT_BYTES..STAT_BYTES + id_bytes]);
        at += length + 1;
        rest = rest.get(if is_compressed { at } else { at.next_multiple_of(8) }..)?;
    }
    Some(())
}

const ID_BYTES: [usize; 2] = [20, 32];

/// A digest of what is staged, which `git status` leaves as it is.
pub fn staged(index: &[u8]) -> Option<String> {
    ID_BYTES.into_iter().find_map(|id_bytes| {
        let mut hash = sha2::Sha256::new();
        entries(index, id_bytes, |path, stat, id| {
            hash.update([path, b"\0", &stat[MODE_AT..MODE_AT + 4], id].concat())
        })?;
        Some(format!("{:x}", hash.finalize()))
    })
}

/// The folder that the `.git` of `top` is, or names.
pub fn git_folder_of(top: &Path) -> Option<PathBuf> {
    let own = top.join(".git");
    if own.is_dir() {
        return Some(own);
    }
    let text = String::from_utf8(read_start(&own, 4096)?).ok()?;
    Some(top.join(text.strip_prefix("gitdir: ")?.trim_end()))
}

/// The stat and the id of what is staged for `path`.
fn entry_of(path: &Path) -> Option<[Vec<u8>; 2]> {
    let (top, folder) =
        path.ancestors().skip(1).find_map(|top| Some((top, git_folder_of(top)?)))?;
    let wanted = path.strip_prefix(top).ok()?.as_os_str().as_bytes();
    let index = read_start(&folder.join("index"), MAX_BYTES)?;
    ID_BYTES.into_iter().find_map(|id_bytes| {
        let mut found = None;
        entries(&index, id_bytes, |path, stat, id| {
            if path == wanted {
                found = Some([stat.to_vec(), id.to_vec()]);
            }
        })?;
        found
    })
}

/// What `stat` said when `path` was staged, in the index's order. The two times have two fields each.
pub fn staged_stat(path: &Path) -> Option<[u32; STAT_BYTES / 4]> {
    let [stat, _] = entry_of(path)?;
    Vec::from_iter(stat.as_chunks().0.iter().copied().map(u32::from_be_bytes)).try_into().ok()
}

/// A run can make this true, with `git add`.
pub fn tracks_path(path: &Path) -> bool {
    entry_of(path).is_some()
}

/// A run cannot make this true without knowing `content`.
pub fn tracks_content(path: &Path, content: &[u8]) -> bool {
    let Some([_, id]) = entry_of(path) else { return false };
    let is_staged = |content: &[u8]| {
        let blob = [format!("blob {}\0", content.len()).as_bytes(), content].concat();
        id == sha1::Sha1::digest(&blob)[..] || id == sha2::Sha256::digest(&blob)[..]
    };
    is_staged(content)
        || str::from_utf8(content).is_ok_and(|it| is_staged(it.replace("\r\n", "\n").as_bytes()))
}
