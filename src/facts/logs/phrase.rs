//! Searching text: for one phrase of a rule, for any of a list, and for the markers of all rule sets at once.

use std::ops::Range;
use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, AhoCorasickKind, Anchored, Input, MatchKind, StartKind};
use memchr::memmem::Finder;

use super::rules::{SETS, SetMask};

/// Text to look for, in which `*` stands for any text.
///
/// A phrase that begins with a small letter or a digit is found only at the start of a word. So `correctable` is not in
/// `uncorrectable`, and `0 errors` is not in `10 errors`.
pub struct Phrase {
    first: Finder<'static>,
    /// The piece after each `*`.
    rest: Vec<Finder<'static>>,
}

impl Phrase {
    pub fn new(text: &str) -> Self {
        let mut pieces = text.split('*').map(|piece| Finder::new(piece).into_owned());
        Self { first: pieces.next().expect("a split gives at least one piece"), rest: pieces.collect() }
    }

    /// The text before the first `*`.
    pub fn start(&self) -> &[u8] {
        self.first.needle()
    }

    pub fn find(&self, text: &str) -> Option<Range<usize>> {
        let text = text.as_bytes();
        let is_inside_word = |start: usize| {
            matches!(text.get(start), Some(b'a'..=b'z' | b'0'..=b'9'))
                && text[..start].last().is_some_and(u8::is_ascii_alphanumeric)
        };
        let mut start = self.first.find(text)?;
        while is_inside_word(start) {
            start += 1 + self.first.find(&text[start + 1..])?;
        }
        let mut end = start + self.start().len();
        for piece in &self.rest {
            end += piece.find(&text[end..])? + piece.needle().len();
        }
        Some(start..end)
    }
}

/// A list of texts that are looked for all at once.
pub struct AnyOf(AhoCorasick);

impl AnyOf {
    pub fn new(texts: &[&[u8]]) -> Self {
        let mut builder = AhoCorasick::builder();
        builder.match_kind(MatchKind::LeftmostFirst).start_kind(StartKind::Both).kind(Some(AhoCorasickKind::DFA));
        Self(builder.build(texts).expect("they are few and short"))
    }

    pub fn is_in(&self, text: &str) -> bool {
        self.0.is_match(text)
    }

    pub fn begins(&self, text: &str) -> bool {
        self.0.is_match(Input::new(text).anchored(Anchored::Yes))
    }
}

/// The search is vectorised only for so many patterns, and is several times slower for more.
const MARKERS_IN_A_SEARCH: usize = 64;

struct MarkerSearch {
    automaton: AhoCorasick,
    /// The sets that each pattern stands for.
    sets: Vec<SetMask>,
}

static SEARCHES: LazyLock<Vec<MarkerSearch>> = LazyLock::new(|| {
    let markers_of = |index: usize| SETS[index].markers.iter().map(Phrase::start);
    let mut markers = Vec::new();
    for marker in (0..SETS.len()).flat_map(markers_of) {
        if !markers.contains(&marker) {
            markers.push(marker);
        }
    }
    // Only the longest marker at a place is found, so it also stands for those that it begins with.
    let sets_of = |marker: &&[u8]| {
        let has_it = |index: &usize| markers_of(*index).any(|own| marker.starts_with(own));
        (0..SETS.len()).filter(has_it).map(|index| 1 << index).sum()
    };
    let search = |markers: &[&[u8]]| MarkerSearch {
        automaton: AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(markers).expect("they are few"),
        sets: markers.iter().map(sets_of).collect(),
    };
    let searches = markers.len().div_ceil(MARKERS_IN_A_SEARCH);
    markers.chunks(markers.len().div_ceil(searches)).map(search).collect()
});

/// The offset of each marker in `text`, in order, with the sets that it belongs to.
///
/// Most lines hold no marker, and cost no more than their share of this search.
pub fn markers(text: &[u8]) -> Vec<(usize, SetMask)> {
    let mut found = Vec::new();
    for search in SEARCHES.iter() {
        let mut from = 0;
        while let Some(marker) = search.automaton.find(Input::new(text).range(from..)) {
            found.push((marker.start(), search.sets[marker.pattern()]));
            // Markers may overlap.
            from = marker.start() + 1;
        }
    }
    found.sort_unstable();
    found
}

/// The sets whose markers `text` holds.
pub fn marked_sets(text: &[u8]) -> SetMask {
    markers(text).iter().fold(0, |all, (_, sets)| all | sets)
}
