//! Model files. One must be in a declared format that holds only data; loading a pickle runs its code.

use std::{collections::BTreeMap, fs::File, os::unix::fs::FileExt};

use anyhow::{Context, Result, bail, ensure};
use redoubt_model::release::Format;
use serde::Deserialize;

const PICKLES: [&str; 7] = [".pkl", ".pickle", ".pt", ".pth", ".ckpt", ".joblib", ".dill"];
const MODELS: [&str; 7] = [".safetensors", ".gguf", ".onnx", ".h5", ".keras", ".ggml", ".npz"];
const MAX_HEADER_BYTES: u64 = 16 << 20;
const MAX_ONNX_FIELDS: usize = 100_000;

struct Bytes<'a> {
    file: &'a File,
    length: u64,
}

impl Bytes<'_> {
    /// Fewer than `most` at the end of the file.
    fn at(&self, offset: u64, most: u64) -> Result<Vec<u8>> {
        let mut bytes = vec![0; most.min(self.length.saturating_sub(offset)) as usize];
        self.file.read_exact_at(&mut bytes, offset)?;
        Ok(bytes)
    }

    fn number(&self, offset: u64) -> Result<u64> {
        Ok(u64::from_le_bytes(self.at(offset, 8)?.try_into().ok().context("it is cut short")?))
    }

    /// With the offset after it.
    fn varint(&self, offset: u64) -> Result<(u64, u64)> {
        let bytes = self.at(offset, 9)?;
        let last = bytes.iter().position(|it| it & 0x80 == 0).context("it is cut short")?;
        Ok((
            bytes[..=last].iter().rev().fold(0, |sum, it| sum << 7 | u64::from(it & 0x7f)),
            offset + last as u64 + 1,
        ))
    }

    /// By its first bytes: a binary pickle, or the zip file that PyTorch keeps one in.
    fn is_pickle(&self) -> Result<bool> {
        let start = self.at(0, 512)?;
        let is_zipped =
            start.starts_with(b"PK\x03\x04") && start.windows(8).any(|it| it == b"data.pkl");
        Ok(is_zipped || matches!(start[..], [0x80, 2..=5, opcode, ..] if opcode != 0))
    }

    /// A JSON header, whose tensors take up exactly the rest of the file.
    fn check_safetensors(&self) -> Result<()> {
        #[derive(Deserialize)]
        struct Tensor {
            data_offsets: (u64, u64),
        }
        let size = self.number(0)?;
        ensure!(size <= MAX_HEADER_BYTES.min(self.length - 8), "its header's length is wrong");
        let mut header: BTreeMap<String, serde_json::Value> =
            serde_json::from_slice(&self.at(8, size)?).context("its header is not JSON")?;
        header.remove("__metadata__");
        let mut spans = header
            .values()
            .map(|it| Ok(Tensor::deserialize(it)?.data_offsets))
            .collect::<Result<Vec<_>>>()?;
        spans.sort_unstable();
        let end = spans
            .iter()
            .try_fold(0, |at, (start, end)| (*start == at && end >= start).then_some(*end));
        ensure!(end == Some(self.length - 8 - size), "its tensors do not fill it");
        Ok(())
    }

    fn check_gguf(&self) -> Result<()> {
        ensure!(
            matches!(self.at(0, 8)?[..], [b'G', b'G', b'U', b'F', 2 | 3, 0, 0, 0]),
            "it does not start as GGUF 2 or 3 does"
        );
        ensure!(
            self.number(8)?.saturating_add(self.number(16)?) <= self.length / 8,
            "it counts more entries than it can hold"
        );
        Ok(())
    }

    /// A whole protobuf message, with a version and a graph.
    fn check_onnx(&self) -> Result<()> {
        const NEEDED: [u64; 2] = [1 << 3, 7 << 3 | 2];
        let (mut at, mut tags) = (0, Vec::new());
        while at < self.length && tags.len() < MAX_ONNX_FIELDS {
            let (tag, after_tag) = self.varint(at)?;
            let (value, after) = self.varint(after_tag)?;
            at = match tag & 7 {
                0 => after,
                2 => after.saturating_add(value),
                _ => bail!("it has a field that no ONNX model has"),
            };
            tags.push(tag);
        }
        ensure!(
            at == self.length && NEEDED.iter().all(|it| tags.contains(it)),
            "it is cut short, or has no graph"
        );
        Ok(())
    }
}

/// For every file of a package.
pub fn check(path: &str, declared: Option<Format>, file: &File) -> Result<()> {
    let (bytes, lower) = (Bytes { file, length: file.metadata()?.len() }, path.to_lowercase());
    let ends = |endings: &[&str]| endings.iter().any(|it| lower.ends_with(it));
    ensure!(
        !ends(&PICKLES) && !bytes.is_pickle()?,
        "{path:?} is a pickle, which runs code when it is loaded; convert it to safetensors"
    );
    let checked = match declared {
        Some(Format::Safetensors) => bytes.check_safetensors(),
        Some(Format::Gguf) => bytes.check_gguf(),
        Some(Format::Onnx) => bytes.check_onnx(),
        None if ends(&MODELS) => bail!(
            "{path:?} is a model; declare it under [models] in release.toml, as safetensors, gguf or onnx"
        ),
        None => Ok(()),
    };
    checked.with_context(|| format!("{path:?} is not in the format that it is declared as"))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    /// One tensor of four floats each, as the `gguf` and `onnx` packages write them.
    const GGUF: &[u8] = include_bytes!("../../../../../tests/fuzz/inputs/model_file/tiny.gguf");
    const ONNX: &[u8] = include_bytes!("../../../../../tests/fuzz/inputs/model_file/tiny.onnx");

    fn fault(format: Format, bytes: &[u8]) -> String {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(bytes).unwrap();
        check("model", Some(format), &file).err().map(|it| format!("{it:#}")).unwrap_or_default()
    }

    #[test]
    fn a_model_passes_only_as_its_own_format_and_not_when_broken() {
        assert_eq!([fault(Format::Gguf, GGUF), fault(Format::Onnx, ONNX)], ["", ""]);
        for (format, bytes, said) in [
            (Format::Gguf, ONNX, "does not start as GGUF"),
            (Format::Gguf, &GGUF[..20], "cut short"),
            (Format::Gguf, &[&GGUF[..8], &[0xff; 8], &GGUF[16..]].concat(), "more entries"),
            (Format::Onnx, GGUF, "no ONNX model has"),
            (Format::Onnx, &ONNX[..ONNX.len() - 1], "cut short"),
            (Format::Onnx, &ONNX[..2], "no graph"),
            (Format::Safetensors, GGUF, "header's length"),
        ] {
            assert!(fault(format, bytes).contains(said), "{said}: {}", fault(format, bytes));
        }
    }
}
