//! Finds the reports in a tree of folders, however they were put there, and whatever else may hide one.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::folder::{self, JOURNAL, JSON, PAGE};
use super::signed::{Listing, SIGNATURE, SIGNERS, SUMS, lower_name};

/// A folder that holds both of these files is the output of `fleet`.
pub const FLEET_JSON: &str = "fleet.json";
pub const FLEET_PAGE: &str = "fleet.html";
/// The subfolders of that output, with a page and a bundle for each part at fault.
pub const TICKETS: &str = "tickets";
pub const RETURNS: &str = "returns";

const MOST_DEPTH: usize = 32;
/// The folders that file systems and desktops make for themselves, besides the hidden ones.
const SYSTEM_FOLDERS: [&str; 4] = ["lost+found", "system volume information", "$recycle.bin", "__macosx"];
const ARCHIVE_ENDINGS: [&str; 15] =
    ["zip", "tar", "gz", "tgz", "bz2", "tbz2", "xz", "txz", "zst", "tzst", "lz4", "lzma", "7z", "rar", "cab"];
/// How archives begin, with the offset of those bytes.
const ARCHIVE_MARKS: [(usize, &[u8]); 7] = [
    (0, b"PK\x03\x04"),
    (0, b"\x1f\x8b"),
    (0, b"\xfd7zXZ"),
    (0, b"\x28\xb5\x2f\xfd"),
    (0, b"7z\xbc\xaf"),
    (0, b"Rar!"),
    (257, b"ustar"),
];
/// Office documents are zip files too.
const DOCUMENT_ENDINGS: [&str; 7] = ["xlsx", "xlsm", "docx", "pptx", "ods", "odt", "numbers"];
/// Text that a report's JSON, its page and its journal have near their start, under whatever name they are saved.
const REPORT_MARKS: [&[&str]; 3] = [&["\"verdict\"", "\"headline\""], &[" suite</title>"], &["{\"record\":{\"at\":"]];

#[derive(Default)]
pub struct ReportSearch {
    /// The folders that hold any of a report's own files.
    pub folders: Vec<PathBuf>,
    /// The folders that `fleet` has written.
    pub decisions: Vec<PathBuf>,
    /// The files that belong to no report.
    pub foreign: Vec<PathBuf>,
    /// What may hide a report, or be one, and cannot be read as such, each with the cause.
    pub unreadable: Vec<(PathBuf, String)>,
    seen: BTreeSet<PathBuf>,
}

/// Where in the tree a path lies.
#[derive(Clone, Copy, Default)]
struct Place {
    depth: usize,
    /// It is within a hidden or a system folder. Reports there count, and what else is there is nobody's business.
    is_hidden: bool,
}

/// Why a file outside any report cannot be passed over, if it cannot.
fn suspicion(path: &Path, place: Place) -> io::Result<Option<&'static str>> {
    let name = lower_name(path);
    let is_named_as_report = folder::run_in_name(&name).is_some();
    if !path.is_file() || place.is_hidden && !is_named_as_report {
        return Ok(None);
    }
    let ending = name.rsplit('.').next().unwrap_or_default();
    let mut start = Vec::new();
    File::open(path)?.take(1024).read_to_end(&mut start)?;
    let has_archive_mark =
        ARCHIVE_MARKS.iter().any(|(at, mark)| start.get(*at..).is_some_and(|rest| rest.starts_with(mark)));
    let has = |mark: &&str| memchr::memmem::find(&start, mark.as_bytes()).is_some();
    Ok(if ARCHIVE_ENDINGS.contains(&ending) || has_archive_mark && !DOCUMENT_ENDINGS.contains(&ending) {
        Some("it is an archive, and may hold a report; unpack it in its place, or move it away")
    } else if REPORT_MARKS.iter().any(|marks| marks.iter().all(has)) {
        Some("it is a report's file outside a report's folder; put the whole folder in its place, or move it away")
    } else {
        None
    })
}

/// Whether this is one of the tickets or bundles that `fleet` has written into the folder `decision`.
fn is_ticket(path: &Path, decision: &Path) -> bool {
    let ticket = decision.join(TICKETS).join(path.with_extension("md").file_name().unwrap_or_default());
    ticket.is_file() && [TICKETS, RETURNS].iter().any(|subfolder| path.parent() == Some(&decision.join(subfolder)))
}

impl ReportSearch {
    /// Searches `places`. Fails if one of them cannot itself be read.
    pub fn of(places: &[PathBuf]) -> Result<Self, crate::input::Error> {
        let mut found = Self::default();
        for place in places {
            found.visit(place, Place::default()).map_err(|cause| crate::input::Error::new(place, cause))?;
        }
        Ok(found)
    }

    /// The same, and fails too if there is no report at all.
    pub fn under(places: &[PathBuf]) -> Result<Self, crate::input::Error> {
        let found = Self::of(places)?;
        match (places, found.unreadable.first()) {
            _ if !found.folders.is_empty() => Ok(found),
            (_, Some((path, cause))) => Err(crate::input::Error::new(path, cause)),
            ([place, ..], None) => Err(crate::input::Error::new(place, "there is no report in it")),
            ([], None) => Ok(found),
        }
    }

    fn visit_file(&mut self, path: &Path, place: Place) -> io::Result<()> {
        let decision = self.decisions.last().filter(|decision| path.starts_with(decision));
        if decision.is_some_and(|decision| is_ticket(path, decision)) {
            return Ok(());
        }
        match suspicion(path, place)? {
            Some(cause) => self.unreadable.push((path.into(), cause.into())),
            None if place.is_hidden || decision.is_some() => {}
            None => self.foreign.push(path.into()),
        }
        Ok(())
    }

    fn visit(&mut self, path: &Path, place: Place) -> io::Result<()> {
        if !self.seen.insert(path.canonicalize()?) {
            return Ok(());
        }
        if !path.is_dir() {
            return self.visit_file(path, place);
        }
        if place.depth > MOST_DEPTH {
            return Err(io::Error::other(format!("it lies more than {MOST_DEPTH} folders deep")));
        }
        let listing = Listing::of(path)?;
        let has = |name: &str| listing.path(name).is_some();
        let is_decision = has(FLEET_JSON) && has(FLEET_PAGE);
        let is_emptied =
            listing.paths().all(|inner| !inner.is_dir()) && folder::run_in_name(&lower_name(path)).is_some();
        let is_report =
            has(JSON) || has(JOURNAL) || has(PAGE) || has(SIGNATURE) && !is_decision || is_emptied && !place.is_hidden;
        if is_decision {
            self.decisions.push(path.into());
        }
        if is_report {
            self.folders.push(path.into());
        }
        let own = [JSON, JOURNAL, PAGE, SIGNATURE, SUMS, SIGNERS].map(|name| listing.path(name).filter(|_| is_report));
        // One stray file of a report's name must not hide what lies beside it.
        for inner in listing.paths().filter(|inner| !own.contains(&Some(inner))) {
            let name = lower_name(inner);
            let is_hidden = place.is_hidden || name.starts_with('.') || SYSTEM_FOLDERS.contains(&name.as_str());
            match self.visit(inner, Place { depth: place.depth + 1, is_hidden }) {
                Err(cause) if !is_hidden => self.unreadable.push((inner.into(), cause.to_string())),
                _ => {}
            }
        }
        Ok(())
    }
}
