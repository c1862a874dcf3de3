//! Reading files that people saved: with a limit on their size, in the encodings that editors use.

use std::io::{self, Read};
use std::path::Path;

pub const MIB: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
#[error("{file}: {problem}")]
pub struct Error {
    pub file: String,
    pub problem: String,
}

impl Error {
    pub fn new(path: &Path, problem: impl ToString) -> Self {
        Self { file: path.display().to_string(), problem: problem.to_string() }
    }
}

/// Reads a file, or a pipe, of at most `most` bytes.
pub fn bytes(path: &Path, most: u64) -> io::Result<Vec<u8>> {
    let too_large = || io::Error::other(format!("it is larger than the limit of {} MiB", most / MIB));
    let file = std::fs::File::open(path)?;
    let stated = file.metadata()?.len();
    if stated > most {
        return Err(too_large());
    }
    let mut bytes = Vec::with_capacity(stated as usize + 1);
    if file.take(most + 1).read_to_end(&mut bytes)? as u64 > most { Err(too_large()) } else { Ok(bytes) }
}

/// Takes UTF-8 and UTF-16, with or without a byte-order mark, and makes every line end a line feed.
pub fn decode(bytes: Vec<u8>) -> Result<String, String> {
    let wide = |unit: fn([u8; 2]) -> u16| {
        let (units, rest) = bytes.as_chunks();
        let text: Result<String, _> = char::decode_utf16(units.iter().copied().map(unit)).collect();
        text.ok().filter(|_| rest.is_empty()).ok_or("it begins as UTF-16 text, and is damaged or cut short")
    };
    let mut text = match bytes[..] {
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => wide(u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => wide(u16::from_be_bytes)?,
        _ => String::from_utf8(bytes).map_err(|error| {
            let before = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            format!("line {} is not UTF-8 text; save the file as UTF-8", 1 + memchr::memchr_iter(b'\n', before).count())
        })?,
    };
    if text.contains('\0') {
        return Err("it is not text: it holds NUL bytes".into());
    }
    // Files that were joined have a mark at the start of each.
    if text.contains('\u{feff}') {
        text = text.replace('\u{feff}', "");
    }
    Ok(if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text })
}

pub fn text(path: &Path, most: u64) -> Result<String, Error> {
    bytes(path, most).map_err(|cause| cause.to_string()).and_then(decode).map_err(|cause| Error::new(path, cause))
}

/// Reads a text file, and names it in whatever `parse` objects to.
pub fn parsed<T>(path: &Path, most: u64, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<T, Error> {
    parse(&text(path, most)?).map_err(|problem| Error::new(path, problem))
}

/// Parses TOML whose top says `format = 1`.
pub fn versioned_toml<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, String> {
    const FORMAT: u32 = 1;
    #[derive(serde::Deserialize)]
    struct Version {
        format: Option<u32>,
    }
    let explain = |cause: toml::de::Error| cause.to_string().trim_end().to_owned();
    match toml::from_str::<Version>(text).map_err(explain)?.format {
        Some(FORMAT) => toml::from_str(text).map_err(explain),
        Some(other) => Err(format!("it has format {other}, and this version of qualify reads format {FORMAT}")),
        None => Err(format!("it needs the line `format = {FORMAT}` at its top")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_encoding_gives_the_same_text() {
        for saved in ["é1\r\nb\r", "\u{feff}é1\nb\n"] {
            let [little, big] =
                [u16::to_le_bytes, u16::to_be_bytes].map(|order| saved.encode_utf16().flat_map(order).collect());
            for bytes in [saved.into(), little, big] {
                assert_eq!(decode(bytes).as_deref(), Ok("é1\nb\n"));
            }
        }
    }

    #[test]
    fn what_is_not_text_or_too_large_is_refused_with_the_cause() {
        for (bytes, cause) in [(&b"a\n\xe9"[..], "line 2"), (b"\xff\xfea", "UTF-16"), (b"PK\x03\x04\0", "NUL")] {
            assert!(decode(bytes.into()).unwrap_err().contains(cause), "{cause}");
        }
        assert!(text("/dev/zero".as_ref(), MIB).unwrap_err().problem.contains("limit of 1 MiB"));
    }
}
