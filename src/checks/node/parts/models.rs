//! Whether the parts are of the models and sizes that the order names.

use crate::check::Facts;
use crate::facts::{Card, Kind};
use crate::model::{Code, Finding, Judgement, NODE};
use crate::profile::Expected;

/// Each way in which a card differs from its table, or with `Err` what could not be read of it.
fn differences(card: &Card, expected: &Expected, facts: &Facts) -> Vec<Result<String, &'static str>> {
    let mut differences = Vec::new();
    let names = card.model_names();
    // An order says SXM or OAM, which the driver's name of a GPU often does not.
    let is_on_baseboard = card.id.as_ref().is_some_and(|id| facts.models.find(id).is_on_baseboard);
    let socket = if !is_on_baseboard {
        ""
    } else if facts.inventory.has_amd_gpu() {
        "AMD OAM"
    } else {
        "SXM"
    };
    if !expected.models.accepts_model(&format!("{names} {socket}")) {
        // A NIC's part number takes root to read.
        let may_be_unread = card.kind == Kind::Nic
            && card.part_number.is_none()
            && !Card::chip_names().any(|name| expected.models.accepts_model(name));
        differences.push(match card.kind {
            Kind::Gpu | Kind::Drive if card.model.is_none() => Err("model"),
            _ if may_be_unread || names.is_empty() => Err("part number"),
            _ => Ok(format!("is a {names}, and should be a {}", expected.models)),
        });
    }
    match (&expected.capacity, card.bytes) {
        (Some(capacity), Some(bytes @ 1..)) if !capacity.is_reached_by(bytes) => {
            differences.push(Ok(format!("has {}, and should have {capacity}", card.size().unwrap_or_default())));
        }
        (Some(_), None | Some(0)) => differences.push(Err("capacity")),
        _ => {}
    }
    differences
}

fn judge_cards(facts: &Facts, kind: Kind, out: &mut Judgement) {
    let Facts { inventory, profile, .. } = facts;
    let cards = inventory.of_kind(kind).iter();
    let judged = Vec::from_iter(
        cards.filter_map(|card| Some((card, differences(card, profile.table_of(card, inventory)?, facts)))),
    );
    let right = judged.iter().filter(|(card, differences)| differences.is_empty() && profile.covers(card, inventory));
    // What the node has beyond the order, such as a drive to boot from, may be anything.
    let has_enough = kind != Kind::Gpu && profile.count(kind).is_some_and(|wanted| right.count() >= wanted as usize);
    for (card, differences) in judged.iter().filter(|(card, _)| !has_enough || !profile.covers(card, inventory)) {
        for difference in differences {
            let title = card.title();
            let (code, message) = match difference {
                Ok(difference) => (Code::WrongPart, format!("{title} {difference}.")),
                // Whatever keeps the driver from a GPU has its own finding.
                Err(what) if kind == Kind::Gpu && facts.discovery.is_some() => {
                    (Code::BlockedByEarlierFault, format!("Its driver did not give its {what}."))
                }
                Err(what) => (Code::Unreadable, format!("The {what} of {title} could not be read.")),
            };
            out.findings.push(Finding::new(code, &card.part(), &message).about(&message));
        }
    }
}

fn judge_processors(Facts { inventory, profile, .. }: &Facts) -> Option<Finding> {
    let models = Some(&profile.cpu.models).filter(|models| models.is_stated())?;
    let finding = match &inventory.processors.name {
        Some(name) if models.accepts_model(name) => return None,
        Some(name) => {
            Finding::new(Code::WrongPart, NODE, format!("The processors are {name}, and should be {models}."))
        }
        None => Finding::new(Code::Unreadable, NODE, "The processors' model could not be read."),
    };
    Some(finding.about("processors"))
}

fn judge_dimms(Facts { inventory, profile, .. }: &Facts, out: &mut Judgement) {
    let expected = &profile.dimm;
    if !expected.models.is_stated() && expected.capacity.is_none() && expected.megatransfers.is_none() {
        return;
    }
    let Some(dimms) = &inventory.dimms else {
        return out.findings.push(
            Finding::new(Code::Unreadable, NODE, "The DIMMs could not be read, which takes root.").about("DIMMs"),
        );
    };
    for dimm in dimms {
        let names = Vec::from_iter([&dimm.maker, &dimm.part_number].into_iter().flatten().cloned()).join(" ");
        let mut find = |code, about: &str, message: String| {
            out.findings.push(Finding::new(code, &dimm.part(), message).about(about))
        };
        if !expected.models.accepts_model(&names) {
            find(Code::WrongPart, "model", format!("This DIMM is a {names:?}, and should be a {}.", expected.models));
        }
        if let Some(capacity) = expected.capacity.as_ref().filter(|capacity| !capacity.is_reached_by(dimm.bytes)) {
            find(
                Code::WrongPart,
                "capacity",
                format!("This DIMM has {} GiB, and should have {capacity}.", dimm.bytes >> 30),
            );
        }
        match (dimm.megatransfers, expected.megatransfers) {
            (Some(speed), Some(least)) if speed < least => {
                find(Code::WrongPart, "speed", format!("This DIMM runs at {speed} MT/s, and should run at {least}."));
            }
            (None, Some(_)) => find(Code::Unreadable, "speed", "The firmware does not give this DIMM's speed.".into()),
            _ => {}
        }
    }
}

pub fn judge(facts: &Facts, out: &mut Judgement) {
    for kind in Kind::ALL {
        judge_cards(facts, kind, out);
    }
    out.findings.extend(judge_processors(facts));
    judge_dimms(facts, out);
}
