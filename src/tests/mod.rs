//! Tests of the source as a whole.

mod parsers;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// In a page of docs/, `wanted` is the rows of its first table; in any other file, all of it. Where they differ, the
/// file is corrected and the test fails.
pub fn assert_generated(name: &str, wanted: &str) {
    let path = Path::new(ROOT).join("docs").join(name);
    let old = std::fs::read_to_string(&path).unwrap();
    let new = match old.split_once("---|\n").filter(|_| name.ends_with(".md")) {
        Some((before, rest)) => {
            format!("{before}---|\n{wanted}{}", rest.find("\n\n").map_or("", |end| &rest[end + 1..]))
        }
        None => wanted.into(),
    };
    if new != old {
        std::fs::write(path, new).unwrap();
        panic!("docs/{name} was out of date, and has been generated again");
    }
}

fn source(path: &Path) -> String {
    match path.read_dir() {
        Ok(entries) => entries.map(|entry| source(&entry.unwrap().path())).collect(),
        Err(_) => std::fs::read_to_string(path).unwrap(),
    }
}

#[test]
fn no_folder_imports_one_that_imports_it() {
    let paths = regex_lite::Regex::new(r"crate::(\w+|\{[^}]*\})").unwrap();
    let modules = Path::new(ROOT).join("src").read_dir().unwrap().map(|entry| {
        let path = entry.unwrap().path();
        let (name, text) = (path.file_stem().unwrap().to_str().unwrap().to_owned(), source(&path));
        let used = paths
            .find_iter(&text)
            .flat_map(|found| found.as_str()[7..].split(|letter: char| !letter.is_alphanumeric()));
        let used = BTreeSet::from_iter(used.filter(|used| ![&name, "tests"].contains(used)).map(String::from));
        (name, used)
    });
    let mut left = BTreeMap::from_iter(modules);
    assert!(left["cli"].contains("run"));
    while let Some(leaf) =
        left.iter().find(|(_, used)| used.iter().all(|used| !left.contains_key(used))).map(|(name, _)| name.clone())
    {
        left.remove(&leaf);
    }
    assert!(left.is_empty(), "there is a cycle among {left:?}");
}
