//! The rules of docs/fleet.md, held against seeded histories of runs, repairs, renames, swaps, clocks and waivers.

mod delivery;

use std::collections::BTreeSet;

use self::delivery::{Delivery, TrueRun, run_id};
use super::{Request, Standing, decide};

const HISTORIES: u64 = 10_000;

/// The standing of each server. It asserts that each is one node of the decision, with its own runs and no others.
fn standings(delivery: &Delivery, seed: u64) -> Vec<Standing> {
    let request = Request { waivers: delivery.waivers.iter().cloned().collect(), ..Request::default() };
    let fleet = decide(delivery.gathered(), &request);
    let standing = |server: usize| {
        let own = BTreeSet::from_iter(runs_of(delivery, server).map(|(index, _)| run_id(index)));
        let node = fleet
            .nodes
            .iter()
            .find(|node| BTreeSet::from_iter(node.reports.iter().map(|report| report.run.clone())) == own);
        node.unwrap_or_else(|| panic!("seed {seed}: server {server} is not known by its parts: {:?}", delivery.runs))
            .standing
    };
    (0..delivery.servers.len()).map(standing).collect()
}

fn runs_of(delivery: &Delivery, server: usize) -> impl Iterator<Item = (usize, &TrueRun)> {
    delivery.runs.iter().enumerate().filter(move |(_, run)| run.node == server)
}

/// Whether the failure of this run still counts against a server, in truth.
fn stands_against(delivery: &Delivery, index: usize, server: usize) -> bool {
    let failed = &delivery.runs[index];
    let Some(gpu) = failed.failed_slot.map(|slot| failed.server.gpus[slot]) else { return false };
    let has_it_now = delivery.servers[server].gpus.contains(&gpu);
    let is_waived = delivery.is_waived(index);
    let passes = || runs_of(delivery, server).filter(|(_, run)| run.failed_slot.is_none() && run.depth >= failed.depth);
    if failed.node == server {
        let cures = |run: &TrueRun| is_waived || !has_it_now && !run.server.gpus.contains(&gpu);
        // Where nothing shows the order of the runs, a waiver is the buyer's word for it.
        let is_vouched_for = is_waived && !delivery.is_order_evident();
        !passes().any(|(later, run)| (later > index || is_vouched_for) && cures(run))
    } else {
        has_it_now && !(is_waived && passes().any(|(_, run)| run.server.gpus.contains(&gpu)))
    }
}

/// Why a server must not be accepted, in truth.
fn flaw(delivery: &Delivery, server: usize) -> Option<&'static str> {
    let now = &delivery.servers[server];
    let has_passed = runs_of(delivery, server).any(|(_, run)| run.failed_slot.is_none() && run.server.gpus == now.gpus);
    let flaws = [
        ((0..delivery.runs.len()).any(|index| stands_against(delivery, index, server)), "a failure stands"),
        (now.drives.len() < 2, "it has lost a drive"),
        (!has_passed, "it has not passed with the parts that it has now"),
    ];
    flaws.into_iter().find(|(holds, _)| *holds).map(|(_, flaw)| flaw)
}

#[test]
fn the_decision_is_sound_in_ten_thousand_histories() {
    let (mut cured, mut refused) = (0, 0);
    for seed in 0..HISTORIES {
        let mut delivery = Delivery::with_history(seed);
        let before = standings(&delivery, seed);
        for (server, &standing) in before.iter().enumerate() {
            match flaw(&delivery, server) {
                Some(flaw) => {
                    assert_ne!(
                        standing,
                        Standing::Accepted,
                        "seed {seed}, server {server}: {flaw}: {:?}",
                        delivery.runs
                    );
                    refused += 1;
                }
                // A sound node may be held back only where nothing shows the order of its runs.
                None if delivery.is_order_evident() => {
                    assert_eq!(standing, Standing::Accepted, "seed {seed}, server {server}: {:?}", delivery.runs);
                    cured += runs_of(&delivery, server).any(|(_, run)| run.failed_slot.is_some()) as u64;
                }
                None => {}
            }
        }
        // The first server is the fastest, so its reruns would make the others look slow.
        (0..2).for_each(|_| delivery.pass_again(0));
        assert_eq!(standings(&delivery, seed)[1..], before[1..], "seed {seed}: a rerun changed another node");
    }
    assert!(cured > HISTORIES / 50 && refused > HISTORIES / 5, "{cured} were cured, and {refused} refused");
}
