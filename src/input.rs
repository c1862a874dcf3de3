//! Reading files that people saved: with a limit on their size, in the encodings that editors use.
//!
//! [`utf8_reader`] alone turns such bytes into text. The byte-order mark says whether they are UTF-8 or UTF-16.

use std::io::{self, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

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
    file.take(most + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > most { Err(too_large()) } else { Ok(bytes) }
}

/// The byte-order mark, which files that were joined have at the start of each.
pub const MARK: &str = "\u{feff}";

/// Reads `source` as UTF-8, without the byte-order mark at its start.
///
/// The mark of UTF-16 has the text converted. Other bytes pass unchanged, valid or not, since a log may hold any.
pub fn utf8_reader(source: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(source)
}

/// Decodes a whole file, and changes nothing in it but to drop the byte-order mark at its start.
pub fn decode_verbatim(bytes: Vec<u8>) -> Result<String, String> {
    let mut utf8 = Vec::with_capacity(bytes.len());
    utf8_reader(&bytes[..]).read_to_end(&mut utf8).map_err(|cause| cause.to_string())?;
    if utf8.contains(&0) {
        return Err(
            "it holds NUL bytes, so it is not text, or is UTF-16 without a byte-order mark; save it as UTF-8".into()
        );
    }
    // The decoder writes U+FFFD in place of what it cannot convert.
    let has_replacement = |text: &[u8]| memchr::memmem::find(text, "\u{fffd}".as_bytes()).is_some();
    if has_replacement(&utf8) && !has_replacement(&bytes) {
        return Err("it begins as UTF-16 text, and is damaged or cut short".into());
    }
    String::from_utf8(utf8).map_err(|error| {
        let before = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        format!("line {} is not UTF-8 text; save the file as UTF-8", 1 + memchr::memchr_iter(b'\n', before).count())
    })
}

/// Decodes a whole file, and makes every line end a line feed.
pub fn decode(bytes: Vec<u8>) -> Result<String, String> {
    let mut text = decode_verbatim(bytes)?;
    if text.contains(MARK) {
        text = text.replace(MARK, "");
    }
    Ok(if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text })
}

pub fn text(path: &Path, most: u64) -> Result<String, Error> {
    let bytes = bytes(path, most).map_err(|cause| Error::new(path, cause))?;
    decode(bytes).map_err(|cause| Error::new(path, cause))
}

/// Reads and parses a text file. An error of `parse` gets the file's name.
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
        for saved in ["\u{feff}é1\r\nb\r", "\u{feff}é1\nb\n"] {
            let [little, big] =
                [u16::to_le_bytes, u16::to_be_bytes].map(|order| saved.encode_utf16().flat_map(order).collect());
            for bytes in [saved.into(), saved[MARK.len()..].into(), little, big] {
                assert_eq!(decode(bytes).as_deref(), Ok("é1\nb\n"));
            }
        }
    }

    #[test]
    fn only_the_first_mark_is_dropped_verbatim_and_all_are_from_joined_files() {
        let joined = "\u{feff}a\r\n\u{feff}b";
        assert_eq!(decode_verbatim(joined.into()).as_deref(), Ok("a\r\n\u{feff}b"));
        assert_eq!(decode(joined.into()).as_deref(), Ok("a\nb"));
    }

    #[test]
    fn a_stream_may_be_cut_anywhere() {
        let text = "\u{feff}Xid 79 é 🙂\n";
        let [little, big] =
            [u16::to_le_bytes, u16::to_be_bytes].map(|order| Vec::from_iter(text.encode_utf16().flat_map(order)));
        for bytes in [text.into(), little, big] {
            for cut in 0..bytes.len() {
                let decoded = io::read_to_string(utf8_reader(bytes[..cut].chain(&bytes[cut..]))).unwrap();
                assert_eq!(decoded, text[MARK.len()..]);
            }
        }
    }

    #[test]
    fn a_replacement_character_that_was_saved_is_kept() {
        assert_eq!(decode("a\u{fffd}".into()).as_deref(), Ok("a\u{fffd}"));
    }

    #[test]
    fn what_is_not_text_or_too_large_is_refused_with_the_cause() {
        for (bytes, cause) in [
            (&b"a\n\xe9"[..], "line 2"),
            (b"\xef\xbb\xbfa\n\xe9", "line 2"),
            (b"\xff\xfea", "cut short"),
            (b"\xff\xfea\0\0\xd8b\0", "damaged"),
            (b"a\0b\0", "without a byte-order mark"),
            (b"PK\x03\x04\0", "NUL"),
        ] {
            assert!(decode(bytes.into()).unwrap_err().contains(cause), "{cause}");
        }
        assert!(text("/dev/zero".as_ref(), MIB).unwrap_err().problem.contains("limit of 1 MiB"));
    }
}
