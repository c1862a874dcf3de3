//! A folder that holds a node's sys/ and proc/.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::outcome::{Outcome, Report, run};

pub const DEVICES: &str = "sys/bus/pci/devices";
const FACTS: &str = "node.parts,node.pcie,node.ports,node.settings,node.nccl-topology";

pub fn corpus(path: &str) -> String {
    let folder = std::env::var("QUALIFY_CORPUS").expect("QUALIFY_CORPUS names the corpus");
    std::path::absolute(folder).unwrap().join(path).display().to_string()
}

pub struct Tree {
    folder: tempfile::TempDir,
    root: String,
}

impl Tree {
    pub fn new() -> Self {
        let tree = Self::at("root");
        fs::create_dir_all(tree.path(DEVICES)).unwrap();
        tree
    }

    /// For facts that are already on disk.
    pub fn at(root: &str) -> Self {
        Self { folder: tempfile::tempdir().unwrap(), root: root.to_owned() }
    }

    /// Unpacks an archive of the corpus, less its first `skipped` folders, into `place`.
    pub fn unpack(archive: &str, skipped: u32, place: &str) -> Self {
        let tree = Self::at("root");
        fs::create_dir_all(tree.path(place)).unwrap();
        let mut tar = Command::new("tar");
        tar.args(["-xf", &corpus(archive), &format!("--strip-components={skipped}"), "-C"]).arg(tree.path(place));
        run(&mut tar).exits(0);
        tree
    }

    /// `..` is the folder that commands run in.
    pub fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        let relative = relative.as_ref();
        relative
            .strip_prefix("..")
            .map_or(self.folder.path().join("root").join(relative), |beside| self.folder.path().join(beside))
    }

    pub fn write(&self, relative: impl AsRef<Path>, bytes: impl AsRef<[u8]>) {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }

    /// Writes a file of the PCI device.
    pub fn set(&self, pci: &str, file: &str, bytes: impl AsRef<[u8]>) {
        self.write(format!("{DEVICES}/{pci}/{file}"), bytes);
    }

    pub fn unplug(&self, pci: &str) {
        fs::remove_dir_all(self.path(DEVICES).join(pci)).unwrap();
    }

    /// Runs a command as it is given.
    pub fn bare(&self, arguments: &[&str]) -> Outcome {
        run(Command::new(env!("CARGO_BIN_EXE_qualify")).current_dir(&self.folder).args(arguments))
    }

    pub fn qualify(&self, arguments: &[&str]) -> Outcome {
        self.bare(&[arguments, &["--root", &self.root]].concat())
    }

    pub fn inventory(&self) -> Value {
        self.qualify(&["inventory", "--json"]).exits(0).json()
    }

    /// Makes the checks of the node's facts.
    #[track_caller]
    pub fn inspect(&self, arguments: &[&str], exit: i32) -> Report {
        let out = self.path("../out");
        self.qualify(&[&["--only", FACTS, "--out", out.to_str().unwrap()], arguments].concat()).exits(exit).report()
    }

    /// Writes a profile, and returns the arguments that enforce it.
    pub fn order(&self, lines: &str) -> [&'static str; 2] {
        self.write("../order.toml", format!("format = 1\n{lines}\n"));
        ["--profile", "order.toml"]
    }
}
