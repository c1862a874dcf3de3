//! `qualify recover`.

use std::path::PathBuf;

use clap::Args;

use super::{Exit, Failure, status, text};
use crate::report::folder;
use crate::report::keys::Signer;
use crate::run::{journal, record};

#[derive(Args)]
pub struct Options {
    /// The folder of the run, or the --out folder that holds it
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// The key that the run had [default: a one-off key]
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// Where the new report's folder is made [default: beside that of the run]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub fn run(options: &Options) -> Result<Exit, Failure> {
    let signer = Signer::load(options.key.as_deref())?;
    let recover = |path: &PathBuf| -> Result<Exit, Failure> {
        // A run lets go of its journal only once its report is written, so the report is looked for after that.
        let is_going = || journal::is_being_written(&path.join(journal::FILE)).is_ok_and(|is_held| is_held);
        if is_going() {
            // A worker that was being started when the run was killed shares the lock until its own program begins.
            std::thread::sleep(std::time::Duration::from_secs(1));
            if is_going() {
                let folder = path.display();
                return Err(Failure::usage(format!(
                    "{folder}: this run is still going; `qualify status` shows how it stands"
                )));
            }
        }
        if let Ok((report, _)) = folder::open(path) {
            text::print_line(&format!("{} has its report already: {}", path.display(), report.headline));
            return Ok(Exit::of_verdict(report.verdict));
        }
        let whole_path = path.canonicalize().map_err(Failure::at(path))?;
        let written = record::recover(path, options.out.as_deref().or(whole_path.parent()).unwrap_or(path), &signer)?;
        text::summary(&written);
        Ok(Exit::of_run(&written.report))
    };
    status::for_each_run(&options.folder, recover)
}
