//! Facts read from the machine's sysfs and procfs, or from a copy of them.

mod host;
mod kernel_log;
mod pci;

use std::path::{Path, PathBuf};

pub use host::{Activity, Host, allowed_cpus, pin_to, usable_memory_bytes};
pub use kernel_log::KernelLog;
pub use pci::{BusGpu, PciAddress, Vendor};

/// A tree that holds sys/ and proc/.
#[derive(Clone, Debug)]
pub struct Root(PathBuf);

impl Root {
    pub fn new(path: Option<&Path>) -> Self {
        Self(path.unwrap_or(Path::new("/")).to_owned())
    }

    fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.0.join(relative)
    }

    /// A small file's text, trimmed. `None` if it is missing, unreadable or empty.
    fn text(&self, relative: impl AsRef<Path>) -> Option<String> {
        let bytes = std::fs::read(self.path(relative)).ok()?;
        Some(String::from_utf8_lossy(&bytes).trim().to_owned()).filter(|text| !text.is_empty())
    }

    /// The value of the first `key: value` line.
    fn field(&self, relative: impl AsRef<Path>, key: &str) -> Option<String> {
        let text = self.text(relative)?;
        let (_, value) = text.lines().filter_map(|line| line.split_once(':')).find(|(name, _)| name.trim() == key)?;
        Some(value.trim().to_owned())
    }
}
