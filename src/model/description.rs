//! What a report says of one part, and the name by which a technician finds it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{NODE, PartId, PartKind};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Part {
    pub id: PartId,
    pub kind: String,
    pub parent: Option<PartId>,
    /// The label of its socket, slot or bay, like `SXM5`. It is absent where nothing says for certain.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub location: Option<String>,
    pub pci: Option<String>,
    pub serial: Option<String>,
    /// The number under which its maker sells it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub part_number: Option<String>,
    /// A GPU's index in `nvidia-smi` at the time of the run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub index: Option<u32>,
    pub uuid: Option<String>,
    pub model: Option<String>,
    /// Parts are compared only with those of the same class.
    pub class: Option<String>,
    pub details: BTreeMap<String, String>,
}

impl Part {
    /// A part of which only the id is known.
    pub fn new(id: PartId) -> Self {
        let parent = if id.piece_name().is_some() { id.whole() } else { NODE.clone() };
        Self {
            kind: id.report_kind().into(),
            parent: (id != NODE).then_some(parent),
            pci: id.pci().map(String::from),
            id,
            ..Self::default()
        }
    }

    /// Adds the details that are known.
    pub fn with_details<const N: usize>(mut self, details: [(&str, Option<String>); N]) -> Self {
        self.details.extend(details.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))));
        self
    }

    /// Whether this is a whole part of that kind, and not a piece of one.
    pub fn is_a(&self, kind: PartKind) -> bool {
        self.id.kind() == kind && self.id.piece_name().is_none()
    }
}

impl PartId {
    /// Names the part with its location first, like `GPU SXM5, sm17 (0000:9b:00.0, serial 1234)`. With no location it
    /// goes by its id, like `gpu:0000:9b:00.0/sm17 (serial 1234)`.
    pub fn title(&self, location: Option<&str>, serial: Option<&str>) -> String {
        let name = match (location, self.piece_name()) {
            (None, _) => self.to_string(),
            (Some(location), None) => format!("{} {location}", self.kind().noun()),
            (Some(location), Some(piece)) => format!("{} {location}, {piece}", self.kind().noun()),
        };
        let address = location.filter(|_| self.pci().is_some() || self.link_ends().is_some()).map(|_| self.place());
        let marks = address.map(String::from).into_iter().chain(serial.map(|serial| format!("serial {serial}")));
        let marks = Vec::from_iter(marks);
        if marks.is_empty() { name } else { format!("{name} ({})", marks.join(", ")) }
    }

    /// The location of this part, or of the whole that it is a piece of. That of a link is the GPUs at its ends.
    pub fn location_by<'l>(&self, location_of: impl Fn(&PartId) -> Option<&'l str>) -> Option<String> {
        match self.link_ends() {
            Some([a, b]) => Some(format!("between {} and {}", location_of(&a)?, location_of(&b)?)),
            None => location_of(&self.whole()).map(String::from),
        }
    }

    pub fn location_among(&self, parts: &[Part]) -> Option<String> {
        self.location_by(|id| parts.iter().find(|part| part.id == *id)?.location.as_deref())
    }

    /// The serial number of this part, or of the whole that it is a piece of.
    pub fn serial_among<'p>(&self, parts: &'p [Part]) -> Option<&'p str> {
        let whole = self.whole();
        parts.iter().find(|part| part.id == whole)?.serial.as_deref()
    }

    /// The [title](Self::title) of this part, from what `parts` say of it.
    pub fn title_among(&self, parts: &[Part]) -> String {
        self.title(self.location_among(parts).as_deref(), self.serial_among(parts))
    }

    /// The same if the part has a location, and otherwise its bare id, for a line that has little room.
    pub fn name_among(&self, parts: &[Part]) -> String {
        if self.location_among(parts).is_some() { self.title_among(parts) } else { self.to_string() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_location_comes_first_and_a_part_without_one_keeps_its_id() {
        let part = |id: &str, location: Option<&str>| Part {
            location: location.map(String::from),
            serial: Some("77".into()),
            ..Part::new(id.into())
        };
        let parts = [
            part("gpu:0000:9b:00.0", Some("SXM5")),
            part("gpu:0000:19:00.0", Some("SXM2")),
            part("gpu:0000:3b:00.0", None),
            part("dimm:P0 A1", Some("A1")),
        ];
        for (id, title) in [
            ("gpu:0000:9b:00.0", "GPU SXM5 (0000:9b:00.0, serial 77)"),
            ("gpu:0000:9b:00.0/sm17", "GPU SXM5, sm17 (0000:9b:00.0, serial 77)"),
            ("gpu:0000:3b:00.0/sm17", "gpu:0000:3b:00.0/sm17 (serial 77)"),
            ("link:0000:19:00.0-0000:9b:00.0", "link between SXM2 and SXM5 (0000:19:00.0-0000:9b:00.0)"),
            ("link:0000:19:00.0-0000:3b:00.0", "link:0000:19:00.0-0000:3b:00.0"),
            ("dimm:P0 A1", "DIMM A1 (serial 77)"),
            ("node", "node"),
        ] {
            assert_eq!(PartId::from(id).title_among(&parts), title);
        }
    }
}
