//! How a profile states values: exactly, as bounds on a version, by a model's name, or as a capacity.

use std::cmp::Ordering;
use std::fmt;

use serde::Deserialize;

/// The values that a profile accepts, written as one or as a list. An empty list accepts anything.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "OneOrMany")]
pub struct Accepted(pub Vec<String>);

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected text in quotes, or a list of such")]
enum OneOrMany {
    One(String),
    Many(Vec<String>),
}

impl From<OneOrMany> for Accepted {
    fn from(values: OneOrMany) -> Self {
        Self(match values {
            OneOrMany::One(value) => vec![value],
            OneOrMany::Many(values) => values,
        })
    }
}

/// The signs that can begin a bound, with the ways in which a version may then compare to it.
const BOUNDS: [(&str, &[Ordering]); 6] = [
    (">=", &[Ordering::Greater, Ordering::Equal]),
    ("≥", &[Ordering::Greater, Ordering::Equal]),
    ("<=", &[Ordering::Less, Ordering::Equal]),
    ("≤", &[Ordering::Less, Ordering::Equal]),
    (">", &[Ordering::Greater]),
    ("<", &[Ordering::Less]),
];

fn bound(text: &str) -> Option<(&'static [Ordering], &str)> {
    BOUNDS.iter().find_map(|(sign, orderings)| Some((*orderings, text.trim().strip_prefix(sign)?.trim())))
}

/// The fields of a version, each as its length and its digits. That orders decimal and hexadecimal fields alike.
fn fields(version: &str) -> impl Iterator<Item = (usize, String)> {
    let fields = version.trim_start_matches(['v', 'V']).split(|letter: char| !letter.is_ascii_alphanumeric());
    fields
        .map(|field| field.trim_start_matches("0x").trim_start_matches('0').to_lowercase())
        .map(|field| (field.len(), field))
}

/// Whether a version is within all the bounds of text like `>=550, <600`. Only the fields that a bound has count.
fn is_within(bounds: &str, version: &str) -> bool {
    bounds.split(',').all(|each| {
        bound(each).is_some_and(|(orderings, limit)| {
            let own = fields(version).chain(std::iter::repeat_with(Default::default)).take(fields(limit).count());
            orderings.contains(&own.cmp(fields(limit)))
        })
    })
}

/// The words of a model's name. Letter case, punctuation and the generation of an SXM socket make no difference.
fn words(name: &str) -> Vec<String> {
    let name = name.to_lowercase().replace(" gb", "gb");
    let words = name.split(|letter: char| !letter.is_alphanumeric() && letter != '+').filter(|word| !word.is_empty());
    words.map(|word| if word.starts_with("sxm") { "sxm".into() } else { word.into() }).collect()
}

impl Accepted {
    pub fn is_stated(&self) -> bool {
        !self.0.is_empty()
    }

    pub fn accepts(&self, value: &str) -> bool {
        !self.is_stated()
            || self.0.iter().any(|accepted| accepted.eq_ignore_ascii_case(value) || is_within(accepted, value))
    }

    /// Whether `names` has every word of one of the accepted names.
    pub fn accepts_model(&self, names: &str) -> bool {
        let own = words(names);
        !self.is_stated() || self.0.iter().any(|accepted| words(accepted).iter().all(|word| own.contains(word)))
    }

    /// Refuses what looks like a range of versions, and is in no form that is understood.
    pub(super) fn check_versions(&self, key: &str) -> Result<(), String> {
        let is_plain = |text: &str| !text.is_empty() && !text.contains(['<', '>', '=', '≥', '≤', '~', '^', '*']);
        let is_bound = |text: &str| bound(text).is_some_and(|(_, limit)| is_plain(limit) && !limit.contains(' '));
        match self.0.iter().find(|text| !is_plain(text) && !text.split(',').all(is_bound)) {
            Some(text) => {
                Err(format!("{key}: {text:?} is neither a version nor bounds like \">=550\" or \">=550, <600\""))
            }
            None => Ok(()),
        }
    }

    pub(super) fn check_models(&self, key: &str) -> Result<(), String> {
        if self.0.iter().any(|name| words(name).is_empty()) {
            Err(format!("{key}: a model's name is empty"))
        } else {
            Ok(())
        }
    }
}

impl fmt::Display for Accepted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.join(" or "))
    }
}

/// The size of a drive or of a memory, as an order gives it, like `3.84 TB`.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Capacity {
    bytes: f64,
    text: String,
}

impl TryFrom<String> for Capacity {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let unit_bytes = match unit.trim().to_lowercase().as_str() {
            "gb" | "g" => 1e9,
            "tb" | "t" => 1e12,
            "gib" => 2_f64.powi(30),
            "tib" => 2_f64.powi(40),
            _ => f64::NAN,
        };
        match number.trim().parse::<f64>().map(|number| number * unit_bytes) {
            Ok(bytes) if bytes > 0.0 => Ok(Self { bytes, text }),
            _ => Err(format!("{text:?} is no capacity like \"3.84 TB\" or \"64 GB\", with a point and a unit")),
        }
    }
}

impl Capacity {
    /// A maker rounds, and firmware keeps a little to itself.
    pub fn is_reached_by(&self, bytes: u64) -> bool {
        bytes as f64 >= 0.98 * self.bytes
    }

    /// Whether this is that very size, and not the next one up.
    pub fn is_about(&self, bytes: u64) -> bool {
        self.is_reached_by(bytes) && bytes as f64 <= 1.1 * self.bytes
    }

    /// Spells a drive's size as its maker would.
    pub fn spell(bytes: u64) -> String {
        match bytes / 10_000_000_000 {
            hundredths @ 100.. => format!("{} TB", hundredths as f64 / 100.0),
            _ => format!("{} GB", (bytes / 1_000_000_000).max(1)),
        }
    }
}

impl fmt::Display for Capacity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn one(text: &str) -> Accepted {
        Accepted(vec![text.into()])
    }

    #[test]
    fn versions_are_ordered_field_by_field() {
        for (bounds, within, beyond) in [
            (">=550", "580.1", "535.161.08"),
            (">= 550.54", "550.54.15", "550.9"),
            (">=550, <580", "570.124", "580.0"),
            ("<=550", "550.127", "1000"),
            (">=96.00.89", "96.00.CF.00.01", "96.00.74.00.01"),
            ("≥6.8", "6.11.0-26-generic", "5.15.0"),
            (">=0x2b000603", "0x2b000620", "0xd0003e7"),
            (">=2.1", "v2.10", "2"),
            ("550", "550", "550.54"),
        ] {
            assert_eq!(one(bounds).check_versions(""), Ok(()));
            assert!(one(bounds).accepts(within) && !one(bounds).accepts(beyond), "{bounds}");
        }
        for text in ["=>550", "~550", "550.*", ">=", ">=550 <600", ">=550, 600", ""] {
            assert!(one(text).check_versions("").is_err(), "{text}");
        }
    }

    #[test]
    fn a_model_is_known_by_the_words_of_its_name() {
        for (stated, right, wrong) in [
            ("H100 SXM5 80 GB", "NVIDIA H100 80GB HBM3 SXM", "NVIDIA H100 PCIe 80GB"),
            ("h200", "NVIDIA H200", "NVIDIA GH200 480GB"),
            ("Xeon Platinum 8480+", "Intel(R) Xeon(R) Platinum 8480+", "Intel(R) Xeon(R) Platinum 8480C"),
            ("ConnectX-7", "ConnectX-7 MCX75310AAS-NEAT", "ConnectX-6 Dx"),
        ] {
            assert!(one(stated).accepts_model(right) && !one(stated).accepts_model(wrong), "{stated}");
        }
    }

    #[test]
    fn a_capacity_is_read_as_orders_write_it() {
        let capacity = |text: &str| Capacity::try_from(text.to_owned());
        for (text, bytes) in
            [("3.84 TB", 3_840_755_982_336), ("960GB", 960_197_124_096), ("80 gb", 81_559 << 20), ("64 GiB", 64 << 30)]
        {
            assert!(
                capacity(text).unwrap().is_about(bytes) && !capacity(text).unwrap().is_reached_by(bytes / 4 * 3),
                "{text}"
            );
        }
        assert!(["3,84 TB", "3840", "TB", "-1 TB"].iter().all(|text| capacity(text).is_err()));
        assert_eq!([3_840_755_982_336, 960_197_124_096].map(Capacity::spell), ["3.84 TB", "960 GB"]);
    }
}
