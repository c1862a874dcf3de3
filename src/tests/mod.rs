//! Tests of the source as a whole.

pub mod parsers;
#[cfg(feature = "builtin")]
mod servers;
mod structure;

use std::path::{Path, PathBuf};

pub(crate) use parsers::withstands;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// A file of the corpus.
pub fn corpus(path: &str) -> PathBuf {
    Path::new(&std::env::var("QUALIFY_CORPUS").expect("QUALIFY_CORPUS names the corpus")).join(path)
}

/// In a page of docs/, `wanted` is the rows of its first table, or that whole table if it has a header. In any other
/// file, it is all of it. Where they differ, the file is corrected and the test fails.
pub fn assert_generated(name: &str, wanted: &str) {
    let path = Path::new(ROOT).join("docs").join(name);
    let old = std::fs::read_to_string(&path).unwrap();
    let new = match old.split_once("---|\n").filter(|_| name.ends_with(".md")) {
        Some((before, rest)) => {
            let after = rest.find("\n\n").map_or("", |end| &rest[end + 1..]);
            match before.find("\n|").filter(|_| wanted.contains("---|\n")) {
                Some(header) => format!("{}\n{wanted}{after}", &before[..header]),
                None => format!("{before}---|\n{wanted}{after}"),
            }
        }
        None => wanted.into(),
    };
    if new != old {
        std::fs::write(path, new).unwrap();
        panic!("docs/{name} was out of date, and has been generated again");
    }
}
