//! The files that `fleet` writes: its page, its JSON, the baseline and the tickets.

use std::collections::BTreeMap;
use std::fmt::Write;

use minijinja::value::Serde;
use minijinja::{Environment, context};
use serde::Serialize;

use super::outliers::{Bin, Spread};
use super::{Fault, Fleet, Node};
use crate::escape::{file_name, markdown};
use crate::model::PartId;
use crate::report::search::{FLEET_JSON, FLEET_PAGE};
use crate::stats::rounded;

const PLOT_WIDTH: f64 = 240.0;
const PLOT_HEIGHT: f64 = 44.0;

#[derive(Serialize)]
struct Plot<'f> {
    spread: &'f Spread,
    /// The SVG paths of the bars of all values, and of the slow ones.
    all_bars: String,
    slow_bars: String,
    /// Where the usual value and the limit lie, if they are within the plot.
    usual_x: Option<u32>,
    limit_x: Option<u32>,
}

fn plot(spread: &Spread) -> Plot<'_> {
    let most = f64::from(spread.bins.iter().map(|bin| bin.all).max().unwrap_or(1));
    let width = PLOT_WIDTH / spread.bins.len() as f64;
    let bars = |count: fn(&Bin) -> u32| {
        let bins = spread.bins.iter().map(count).enumerate().filter(|&(_, count)| count > 0);
        String::from_iter(bins.map(|(index, count)| {
            // The height follows the square root, so that one slow part shows beside a thousand others.
            let height = (PLOT_HEIGHT * (f64::from(count) / most).sqrt()).max(2.0);
            format!("M{} {PLOT_HEIGHT}v-{height:.0}h{}v{height:.0}z", index as f64 * width, width - 1.0)
        }))
    };
    let x = |value: f64| {
        let share = (value - spread.lowest) / (spread.highest - spread.lowest);
        (0.0..=1.0).contains(&share).then_some((share * PLOT_WIDTH) as u32)
    };
    Plot {
        spread,
        all_bars: bars(|bin| bin.all),
        slow_bars: bars(|bin| bin.slow),
        usual_x: x(spread.usual),
        limit_x: spread.limit.and_then(x),
    }
}

fn page(fleet: &Fleet) -> String {
    let mut plots = BTreeMap::<_, Vec<Plot>>::new();
    for spread in &fleet.spreads {
        plots.entry((&spread.check, &spread.class, &spread.suite)).or_default().push(plot(spread));
    }
    let mut environment = Environment::new();
    environment.add_filter("rounded", rounded);
    environment.add_filter("title", |id: &str, location: Option<&str>| PartId::from(id).title(location, None));
    let page = context! {
        accepted => fleet.is_accepted(),
        headline => fleet.headline(),
        counts => Serde(Vec::from_iter(&fleet.counts)),
        nodes => Serde(Vec::from_iter(fleet.nodes.iter().map(|node| (node, node.brief())))),
        fabric_faults => Serde(&fleet.fabric_faults),
        damaged => Serde(&fleet.damaged),
        foreign => Serde(&fleet.foreign),
        notes => Serde(&fleet.notes),
        plots => Serde(Vec::from_iter(plots.values())),
    };
    // The name's ending turns escaping on.
    environment.render_named_str("page.html", include_str!("page.html"), page).expect("the template is well formed")
}

fn ticket(node: Option<&Node>, faults: &[&Fault]) -> String {
    let known = |text: Option<&String>| text.map_or("not known".into(), |text| markdown(text));
    let first = faults[0];
    let name = node.map_or("the fabric".into(), |node| markdown(&node.name));
    let title = markdown(&first.part.whole().title(first.location.as_deref(), None));
    let mut text = format!("# Return ticket: {title} of {name}\n\n| Field | Value |\n|---|---|\n");
    let chassis = node.and_then(|node| node.serial.as_ref());
    for (field, value) in [
        ("Location", first.location.as_ref()),
        ("Model", first.model.as_ref()),
        ("Part number", first.part_number.as_ref()),
        ("Serial number", first.serial.as_ref()),
        ("Node's serial number", chassis),
    ] {
        let _ = writeln!(text, "| {field} | {} |", known(value));
    }
    if let Some(index) = first.index {
        let _ = writeln!(text, "| Index in nvidia-smi | {index} |");
    }
    for fault in faults {
        let entry = node.and_then(|node| node.reports.iter().find(|entry| entry.run == fault.run));
        let _ = write!(text, "\n## {} on {}\n\n", markdown(&fault.code), markdown(&fault.title()));
        let lines = [
            ("Found", Some(fault.message.clone())),
            ("To do", Some(fault.action.clone())),
            ("Since then", fault.note.clone()),
            (
                "Run",
                Some(entry.map_or(fault.run.clone(), |entry| {
                    format!("{}, {} suite, {}", entry.run, entry.suite, entry.started)
                })),
            ),
            ("Signed by", entry.map(|entry| entry.signer.clone())),
            ("Signed report", Some(fault.folder.clone())),
        ];
        for (label, value) in lines {
            if let Some(value) = value {
                let _ = writeln!(text, "- **{label}:** {}", markdown(&value));
            }
        }
    }
    text
}

/// A return ticket for each part at fault, by the ticket's path in the folder.
pub fn tickets(fleet: &Fleet) -> BTreeMap<String, String> {
    let owners = fleet.nodes.iter().map(|node| (Some(node), &node.faults)).chain([(None, &fleet.fabric_faults)]);
    let mut tickets = BTreeMap::new();
    for (node, faults) in owners {
        let mut parts = BTreeMap::<_, Vec<&Fault>>::new();
        for fault in faults {
            parts.entry((fault.part.whole(), &fault.serial)).or_default().push(fault);
        }
        for ((part, _), faults) in parts {
            let stem = format!("{}-{}", file_name(node.map_or("fabric", |node| &node.name)), file_name(&part));
            // A stick's file system may not tell the cases apart.
            let stem = format!("tickets/{}", stem.trim_start_matches('.').to_lowercase());
            let mut names = [format!("{stem}.md")].into_iter().chain((2..).map(|number| format!("{stem}-{number}.md")));
            let name = names.find(|name| !tickets.contains_key(name)).expect("the numbers do not end");
            tickets.insert(name, ticket(node, &faults));
        }
    }
    tickets
}

/// The names and contents of all files but the tickets.
pub fn files(fleet: &Fleet) -> Vec<(String, String)> {
    let json = serde_json::to_string_pretty(fleet).expect("a fleet is plain data") + "\n";
    let mut files = vec![(FLEET_PAGE.into(), page(fleet)), (FLEET_JSON.into(), json)];
    if let Some(baseline) = &fleet.baseline {
        files.push(("baseline.toml".into(), baseline.clone()));
    }
    files
}
