//! A pack's files, and their form as a zstd-compressed tar archive.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path};

use super::Error;

const COMPRESSION_LEVEL: i32 = 17;
/// Deeper than any real pack; reached only through a link that leads back to its own folder.
const DEEPEST_FOLDER: usize = 32;

/// Contents by relative path.
#[derive(Default)]
pub struct Files(BTreeMap<String, Vec<u8>>);

/// Programs and libraries are executable, and nothing else is.
fn mode(contents: &[u8]) -> u32 {
    if contents.starts_with(b"\x7fELF") { 0o755 } else { 0o644 }
}

impl Files {
    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.0.get(name).map(Vec::as_slice)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.0.iter().map(|(name, contents)| (name.as_str(), contents.as_slice()))
    }

    /// One file, or all under a folder. Links are followed.
    pub(super) fn read(path: &Path) -> Result<Self, Error> {
        let mut files = Self::default();
        files.gather(path, if path.is_dir() { path } else { path.parent().unwrap_or(path) })?;
        Ok(files)
    }

    fn gather(&mut self, path: &Path, base: &Path) -> Result<(), Error> {
        let refuse = |reason: &str| Error::at(path)(io::Error::other(reason));
        let relative = path.strip_prefix(base).unwrap_or(path);
        let kind = fs::metadata(path).map_err(Error::at(path))?;
        if kind.is_file() {
            let name = relative.to_str().ok_or_else(|| refuse("its name is not UTF-8"))?;
            self.0.insert(name.to_owned(), fs::read(path).map_err(Error::at(path))?);
        } else if !kind.is_dir() {
            return Err(refuse("it is neither a file nor a folder"));
        } else if relative.components().count() > DEEPEST_FOLDER {
            return Err(refuse("a link above it leads in a circle"));
        } else {
            for entry in fs::read_dir(path).map_err(Error::at(path))? {
                self.gather(&entry.map_err(Error::at(path))?.path(), base)?;
            }
        }
        Ok(())
    }

    /// The same files always give the same bytes: no times, no owners, and a fixed order.
    pub(super) fn pack(&self) -> io::Result<Vec<u8>> {
        let mut archive = tar::Builder::new(zstd::Encoder::new(Vec::new(), COMPRESSION_LEVEL)?);
        for (name, contents) in self.iter() {
            let mut header = tar::Header::new_gnu();
            header.set_size(contents.len() as u64);
            header.set_mode(mode(contents));
            archive.append_data(&mut header, name, contents)?;
        }
        archive.into_inner()?.finish()
    }

    pub(super) fn unpack(packed: &[u8]) -> io::Result<Self> {
        let mut files = Self::default();
        for entry in tar::Archive::new(zstd::Decoder::new(packed)?).entries()? {
            let mut entry = entry?;
            let (path, mut contents) = (entry.path()?.into_owned(), Vec::new());
            if !path.components().all(|part| matches!(part, Component::Normal(_))) {
                return Err(io::Error::other(format!("{} lies outside the pack", path.display())));
            }
            entry.read_to_end(&mut contents)?;
            files.0.insert(path.to_string_lossy().into_owned(), contents);
        }
        Ok(files)
    }

    /// Writes them under `folder`, which must not exist yet.
    pub fn extract(&self, folder: &Path) -> Result<(), Error> {
        fs::create_dir(folder).map_err(Error::at(folder))?;
        for (name, contents) in self.iter() {
            let path = folder.join(name);
            fs::create_dir_all(path.parent().unwrap_or(folder))
                .and_then(|()| fs::write(&path, contents))
                .and_then(|()| fs::set_permissions(&path, fs::Permissions::from_mode(mode(contents))))
                .map_err(Error::at(&path))?;
        }
        Ok(())
    }
}

impl IntoIterator for Files {
    type Item = (String, Vec<u8>);
    type IntoIter = std::collections::btree_map::IntoIter<String, Vec<u8>>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

#[cfg(feature = "builtin")]
impl From<&include_dir::Dir<'_>> for Files {
    fn from(folder: &include_dir::Dir) -> Self {
        let own = folder.files().map(|file| (file.path().to_string_lossy().into_owned(), file.contents().to_vec()));
        Self(own.chain(folder.dirs().flat_map(|inner| Self::from(inner).0)).collect())
    }
}
