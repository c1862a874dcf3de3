//! Describes the node and its GPUs as the parts of a report.

use std::collections::BTreeMap;

use crate::checks::detect::{Sighting, Survey};
use crate::node::Host;
use crate::profile::{Model, Models};
use crate::report::{NODE, Part};

fn details<const N: usize>(details: [(&str, Option<String>); N]) -> BTreeMap<String, String> {
    details.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
}

fn gibibytes(bytes: u64) -> String {
    format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30))
}

pub fn model<'m>(gpu: &Sighting, models: &'m Models) -> &'m Model {
    let id = gpu.bus.as_ref().map_or("", |bus| &bus.id);
    models.find(id, gpu.identity().and_then(|identity| identity.default_power_watts))
}

pub fn node(host: Host, survey: Option<&Survey>) -> Part {
    Part {
        id: NODE.into(),
        kind: "node".into(),
        serial: host.serial,
        model: host.product,
        details: details([
            ("processor", host.processor),
            ("memory", host.memory_bytes.map(gibibytes)),
            ("kernel", host.kernel),
            ("nvidia_driver", survey.and_then(|survey| survey.driver.clone().ok())),
            ("ignored_CUDA_VISIBLE_DEVICES", std::env::var("CUDA_VISIBLE_DEVICES").ok()),
        ]),
        ..Part::default()
    }
}

pub fn gpu(gpu: &Sighting, models: &Models) -> Part {
    let (identity, pci_id, model) = (gpu.identity(), gpu.bus.as_ref().map(|bus| bus.id.clone()), model(gpu, models));
    let watts = identity.and_then(|identity| identity.default_power_watts);
    Part {
        id: gpu.part(),
        kind: "gpu".into(),
        parent: Some(NODE.into()),
        pci: Some(gpu.pci.to_string()),
        serial: identity.and_then(|identity| identity.serial.clone()),
        uuid: identity.map(|identity| identity.uuid.clone()),
        model: identity.map(|identity| identity.name.clone()),
        class: identity
            .map(|identity| format!("{} at {} W", pci_id.as_ref().unwrap_or(&identity.name), watts.unwrap_or(0))),
        details: details([
            ("firmware", identity.and_then(|identity| identity.firmware.clone())),
            ("memory", identity.filter(|identity| !identity.mig).map(|identity| gibibytes(identity.memory_bytes))),
            ("SMs", gpu.properties().map(|properties| properties.sms.to_string())),
            ("PCIe", identity.and_then(|identity| identity.best_link).map(|link| link.to_string())),
            ("floors", identity.map(|_| format!("for {} (cards measured: {})", model.name, model.cards))),
            ("id", pci_id),
        ]),
    }
}
