//! `qualify profile`.

use std::path::PathBuf;

use clap::Args;

use super::inventory::Source;
use super::text::{eprint_line, print_line};
use super::{Exit, Failure};
use crate::facts::Inventory;
use crate::image::Payload;
use crate::profile::{Dissent, Platforms, describe, majority};
use crate::report::folder;
use crate::report::search::ReportSearch;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    source: Source,
    /// Take what most of these reports agree on; each is a report's folder, or a folder of them
    #[arg(long, value_name = "DIR", num_args = 1.., conflicts_with = "root")]
    from: Vec<PathBuf>,
}

fn inventories(folders: &[PathBuf]) -> Result<Vec<(String, Inventory)>, Failure> {
    let paths = ReportSearch::under(folders)?.folders;
    let open = |path: &PathBuf| {
        let failed = |failure: Failure| Failure::new(failure.exit, format!("{}: {}", path.display(), failure.message));
        let (report, _) = folder::open(path).map_err(|error| failed(error.into()))?;
        Ok((format!("{} ({})", report.run.node, report.run.id), report.inventory))
    };
    let mut nodes: Vec<(String, Inventory)> = paths.iter().map(open).collect::<Result<_, Failure>>()?;
    // A report that is given twice has one vote.
    nodes.sort_by(|a, b| a.0.cmp(&b.0));
    nodes.dedup_by(|a, b| a.0 == b.0);
    Ok(nodes)
}

pub fn run(options: &Options) -> Result<Exit, Failure> {
    let platforms = Platforms::load(&Payload::load()?.topology)?;
    if options.from.is_empty() {
        let inventory = options.source.inventory()?;
        print_line(&format!("# What {:?} has. Hold it against the order before you agree to it.", inventory.host.name));
        print_line(describe(&inventory, &platforms).trim_end());
        return Ok(Exit::Pass);
    }
    let nodes = inventories(&options.from)?;
    let (profile, dissents) = majority(&nodes, &platforms);
    print_line(&format!(
        "# What most of {} reports have. Hold it against the order before you agree to it.",
        nodes.len()
    ));
    for Dissent { key, usual, nodes } in dissents {
        // A layout is too long to show.
        let is_shown = |value: &str| value.len() <= 80;
        let usual = match usual {
            Some(usual) if is_shown(&usual) => format!("is {usual} on most"),
            Some(_) => "is the same on most".to_owned(),
            None => "is left out, since no value has a majority".to_owned(),
        };
        let describe = |(node, value): &(String, String)| {
            format!("{node} has {}", if is_shown(value) { value } else { "another" })
        };
        let nodes: Vec<String> = nodes.iter().map(describe).collect();
        let line = format!("{key} {usual}; {}", nodes.join("; ")).replace('\n', " ");
        print_line(&format!("# {line}"));
        eprint_line(&format!("dissent: {line}"));
    }
    print_line(profile.trim_end());
    Ok(Exit::Pass)
}
