//! Holds what only the BMC knows against the order: its own firmware, and the power supplies.

use super::parts::{controller_id, fitted_supplies};
use crate::model::{Code, Finding, NODE, Part};
use crate::profile::{BMC_VERSION, Profile};

fn judge_firmware(parts: &[Part], profile: &Profile) -> Option<Finding> {
    let accepted = profile.versions.get(BMC_VERSION)?;
    let controller = parts.iter().find(|part| part.id == controller_id());
    let finding = match controller.and_then(|controller| controller.details.get("firmware")) {
        Some(version) if accepted.accepts(version) => return None,
        Some(version) => {
            Finding::new(Code::WrongVersion, NODE, format!("The BMC's version is {version}, and should be {accepted}."))
        }
        None => Finding::new(Code::Unreadable, NODE, "The BMC's version could not be read."),
    };
    Some(finding.about(BMC_VERSION))
}

fn judge_supplies(parts: &[Part], profile: &Profile) -> Vec<Finding> {
    let supplies = Vec::from_iter(fitted_supplies(parts));
    let models = &profile.power_supply.models;
    let of_node = |code, message: String| Finding::new(code, NODE, message).about("power supplies");
    if supplies.is_empty() && (models.is_stated() || profile.power_supplies > Some(0)) {
        return vec![of_node(Code::Unreadable, "The power supplies could not be listed, which takes the BMC.".into())];
    }
    let judge_model = |supply: &&Part| {
        let names = [supply.details.get("maker"), supply.model.as_ref(), supply.part_number.as_ref()];
        match Vec::from_iter(names.into_iter().flatten().cloned()).join(" ") {
            names if models.accepts_model(&names) => None,
            names if names.is_empty() => {
                Some(Finding::new(Code::Unreadable, &supply.id, "The BMC does not give its model."))
            }
            names => {
                Some(Finding::new(Code::WrongPart, &supply.id, format!("It is a {names}, and should be a {models}.")))
            }
        }
    };
    let found = supplies.len();
    let too_few = profile.power_supplies.filter(|&wanted| found < wanted as usize);
    let too_few = too_few.map(|wanted| {
        of_node(Code::PartMissing, format!("The node should have {wanted} power supplies, and has {found}."))
    });
    supplies.iter().filter_map(judge_model).chain(too_few).collect()
}

/// `parts` are all that the BMC has told of.
pub fn judge(parts: &[Part], profile: &Profile) -> Vec<Finding> {
    judge_supplies(parts, profile).into_iter().chain(judge_firmware(parts, profile)).collect()
}
