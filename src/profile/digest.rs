//! How a report is tied to the profile that it was made under, though that file has gained comments since.

use std::collections::HashSet;

use super::Profile;
use crate::image::sha512;

/// The most comments and blank lines, and the longest file, for which earlier texts are worked out.
const MOST_IDLE_LINES: usize = 64;
const MOST_BYTES: usize = 64 << 10;

/// The digests by which reports may name one profile.
#[derive(Clone, Default)]
pub struct ProfileDigests {
    terms: String,
    texts: HashSet<String>,
}

impl ProfileDigests {
    /// `text` is the digest of the profile's text in a report, and `terms` that of its terms, which older reports lack.
    pub fn matches(&self, text: &str, terms: Option<&str>) -> bool {
        self.texts.contains(text) || terms == Some(&self.terms)
    }
}

impl Profile {
    /// The digest of its keys and values. Comments, spacing and the order of the keys do not change it.
    pub fn terms_sha512(&self) -> String {
        sha512(self.table.to_string().as_bytes())
    }

    /// An older report has only the digest of the text. For its sake, this includes the digest that the text has
    /// without any one series of its comments and blank lines.
    pub fn digests(&self) -> ProfileDigests {
        let lines = Vec::from_iter(self.text.split_inclusive('\n'));
        let is_idle = |&number: &usize| lines[number].trim().is_empty() || lines[number].trim_start().starts_with('#');
        let mut idle = Vec::from_iter((0..lines.len()).filter(is_idle));
        // Within a string of several lines, such a line is no comment.
        if idle.len() > MOST_IDLE_LINES
            || self.text.len() > MOST_BYTES
            || ["\"\"\"", "'''"].iter().any(|quotes| self.text.contains(quotes))
        {
            idle.clear();
        }
        let without = |dropped: &[usize]| {
            let kept = (0..lines.len()).filter(|number| !dropped.contains(number));
            sha512(String::from_iter(kept.map(|number| lines[number])).as_bytes())
        };
        let earlier = (1..=idle.len()).flat_map(|length| idle.windows(length)).map(without);
        ProfileDigests { terms: self.terms_sha512(), texts: earlier.chain([self.sha512.clone()]).collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_comment_changes_no_profile_and_a_value_does() {
        let profile = |text: &str| Profile::parse("order.toml", text.as_bytes()).unwrap();
        let agreed = profile("# Order 7\nformat = 1\n\ngpus = 8\n");
        // The text that is given later, and whether a new report and an old one still match it.
        for (text, new, old) in [
            ("# Order 7\nformat = 1\n\ngpus = 8\n\n# Paid\n", true, true),
            ("# Order 7\n# Signed\nformat = 1\n\ngpus = 8\n", true, true),
            ("gpus=8 # all\nformat=1", true, false),
            ("# Order 7\nformat = 1\n\ngpus = 7\n", false, false),
        ] {
            let digests = profile(text).digests();
            let found =
                [Some(agreed.terms_sha512().as_str()), None].map(|terms| digests.matches(&agreed.sha512, terms));
            assert_eq!(found, [new, old], "{text}");
        }
    }
}
