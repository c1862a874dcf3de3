//! A folder whose every file is listed in SHA512SUMS, which is signed. Reports and `fleet`'s output are such folders.
//!
//! Copying one between systems may change the case of its names and add a desktop's own files. Neither counts as a change.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use ssh_key::PublicKey;

use super::folder::{Error, MOST_BYTES};
use super::keys::{Signer, signer_of};
use crate::image::sha512;

pub const SIGNERS: &str = "allowed_signers";
pub const SUMS: &str = "SHA512SUMS";
pub const SIGNATURE: &str = "SHA512SUMS.sig";
/// The files that macOS and Windows put into a folder unasked.
const DESKTOP_FILES: [&str; 6] = [".ds_store", ".localized", "icon\r", "thumbs.db", "ehthumbs.db", "desktop.ini"];
/// The ends of the names under which Windows' mark of a download shows on other systems.
const ZONE_MARKS: [&str; 2] = [":zone.identifier", "\u{f03a}zone.identifier"];

/// The main file of a folder that verifies.
pub struct Verified {
    pub contents: Vec<u8>,
    pub sha512: String,
    pub key: PublicKey,
}

/// Whether a desktop has added a file of this name, in lower case. `is_there` says whether the folder has some other name,
/// since a desktop keeps some notes beside the file that they are about.
fn is_desktop_litter(name: &str, is_there: impl Fn(&str) -> bool) -> bool {
    let subject = name.strip_prefix("._").or_else(|| ZONE_MARKS.iter().find_map(|mark| name.strip_suffix(mark)));
    DESKTOP_FILES.contains(&name)
        || subject.is_some_and(|subject| subject == "." || DESKTOP_FILES.contains(&subject) || is_there(subject))
}

pub(super) fn lower_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// The entries of one folder, by their names in lower case.
#[derive(Default)]
pub struct Listing {
    entries: BTreeMap<String, PathBuf>,
    /// Entries whose names differ from another's only in case.
    twins: Vec<PathBuf>,
}

impl Listing {
    /// A desktop's own files are left out.
    pub fn of(folder: &Path) -> io::Result<Self> {
        let mut paths = folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<PathBuf>>>()?;
        paths.sort();
        let names = BTreeSet::from_iter(paths.iter().map(|path| lower_name(path)));
        let mut listing = Self::default();
        for path in paths {
            let name = lower_name(&path);
            if !is_desktop_litter(&name, |other| names.contains(other)) || path.is_dir() {
                listing.twins.extend(listing.entries.insert(name, path));
            }
        }
        Ok(listing)
    }

    pub fn path(&self, name: &str) -> Option<&Path> {
        self.entries.get(&name.to_lowercase()).map(PathBuf::as_path)
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.entries.values().chain(&self.twins).map(PathBuf::as_path)
    }

    /// Reads a file, which must be a plain file and not a link.
    pub fn read(&self, name: &str) -> Result<Vec<u8>, String> {
        let path = self.path(name).ok_or(format!("{name} is missing"))?;
        if !path.symlink_metadata().is_ok_and(|kind| kind.is_file()) {
            return Err(format!("{name} is not a plain file"));
        }
        crate::input::bytes(path, MOST_BYTES).map_err(|error| format!("{name} cannot be read: {error}"))
    }

    /// Puts the entries of a subfolder in its place, under names like `tickets/a.md`.
    fn open_subfolder(&mut self, name: &str) -> io::Result<()> {
        let is_folder = |path: &&Path| path.symlink_metadata().is_ok_and(|kind| kind.is_dir());
        let Some(inner) = self.path(name).filter(is_folder).map(Self::of).transpose()? else { return Ok(()) };
        self.entries.remove(&name.to_lowercase());
        self.entries
            .extend(inner.entries.into_iter().map(|(file, path)| (format!("{}/{file}", name.to_lowercase()), path)));
        self.twins.extend(inner.twins);
        Ok(())
    }
}

/// The three files that sign a folder, given the name and the digest of each of its others.
pub fn signing_files(digests: &[(String, String)], signer: &Signer) -> [(&'static str, Vec<u8>); 3] {
    let signers = signer.allowed_signers_line();
    let own = (SIGNERS.to_owned(), sha512(signers.as_bytes()));
    let sums = String::from_iter(digests.iter().chain([&own]).map(|(name, digest)| format!("{digest}  {name}\n")));
    let signature = signer.sign_file(sums.as_bytes());
    [(SIGNERS, signers.into()), (SUMS, sums.into()), (SIGNATURE, signature.into())]
}

/// Checks every byte of a folder, and returns its file `main`.
pub fn verify(folder: &Path, main: &str) -> Result<Verified, Error> {
    let unreadable = |source| Error::Unreadable { path: folder.to_owned(), source };
    let changed = |problem: String| Error::Changed(vec![problem]);
    let mut listing = Listing::of(folder).map_err(unreadable)?;
    let (sums, signature) = match (listing.read(SUMS), listing.read(SIGNATURE)) {
        (Ok(sums), Ok(signature)) => (sums, signature),
        (sums, signature) => return Err(Error::Changed(sums.err().into_iter().chain(signature.err()).collect())),
    };
    let key = signer_of(&sums, &signature)
        .ok_or_else(|| changed(format!("{SUMS} or {SIGNATURE} has changed: the signature does not match")))?;

    let sums = String::from_utf8_lossy(&sums);
    let listed: Option<BTreeMap<&str, &str>> =
        sums.lines().map(|line| line.split_once("  ").map(|(digest, name)| (name, digest))).collect();
    let listed = listed.ok_or_else(|| changed(format!("{SUMS} has a line that names no file of the folder")))?;
    for subfolder in BTreeSet::from_iter(listed.keys().filter_map(|name| Some(name.split_once('/')?.0))) {
        listing.open_subfolder(subfolder).map_err(unreadable)?;
    }
    let mut problems = Vec::new();
    let mut verified = None;
    for (&name, &digest) in &listed {
        match listing.read(name) {
            Ok(contents) if sha512(&contents) != digest => problems.push(format!("{name} has changed")),
            Ok(contents) if name == main => {
                verified = Some(Verified { contents, sha512: digest.into(), key: key.clone() })
            }
            Ok(_) => {}
            Err(problem) => problems.push(problem),
        }
    }
    let own = BTreeSet::from_iter(listed.into_keys().chain([SUMS, SIGNATURE]).filter_map(|name| listing.path(name)));
    let added = listing.paths().filter(|path| !own.contains(path));
    problems.extend(added.map(|path| format!("{} was added", path.strip_prefix(folder).unwrap_or(path).display())));
    if !problems.is_empty() {
        return Err(Error::Changed(problems));
    }
    verified.ok_or_else(|| changed(format!("{main} is missing")))
}
