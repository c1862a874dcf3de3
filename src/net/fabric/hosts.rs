//! Lists of hosts as people and launchers write them, and this node's place in one.

use std::collections::HashSet;
use std::net::Ipv6Addr;

pub const MOST_HOSTS: usize = 16_384;
/// A list may repeat its hosts, as for each of their slots, and no more than this.
const MOST_MENTIONS: usize = 64 * MOST_HOSTS;
const LONGEST_NAME_BYTES: usize = 255;
/// Slurm writes a scattered allocation as one long range.
const LONGEST_PATTERN_BYTES: usize = 128 << 10;
/// Ends the name that is made up for a host whose own is not known.
pub const NAMELESS: &str = ".invalid";

fn too_many() -> String {
    format!("there are more than {MOST_HOSTS} hosts")
}

/// Expands `rack[1-2]-n[01-04,09]`.
pub fn expand(pattern: &str) -> Result<Vec<String>, String> {
    let malformed = || format!("{pattern:?} is not a host's name, or a range like node[01-16]");
    if pattern.len() > LONGEST_PATTERN_BYTES {
        return Err(format!("a word is longer than {LONGEST_PATTERN_BYTES} bytes"));
    }
    let mut names = vec![String::new()];
    let mut rest = pattern;
    while let Some((before, after)) = rest.split_once('[') {
        let (ranges, later) = after.split_once(']').ok_or_else(malformed)?;
        let mut numbers = Vec::new();
        for range in ranges.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let bounds = first.parse::<u32>().ok().zip(last.parse().ok()).filter(|(first, last)| first <= last);
            let (low, high) = bounds.ok_or_else(malformed)?;
            numbers.extend(
                (low..=high).take(MOST_HOSTS + 1).map(|number| format!("{number:0width$}", width = first.len())),
            );
            if names.len() * numbers.len() > MOST_HOSTS {
                return Err(too_many());
            }
        }
        if names[0].len() + before.len() + numbers.iter().map(String::len).max().unwrap_or(0) > LONGEST_NAME_BYTES {
            return Err(malformed());
        }
        names =
            names.iter().flat_map(|name| numbers.iter().map(move |number| format!("{name}{before}{number}"))).collect();
        rest = later;
    }
    let first = format!("{}{rest}", names[0]);
    let is_plain = first.chars().all(|letter| letter.is_ascii_alphanumeric() || "-._".contains(letter));
    if is_plain && first.len() <= LONGEST_NAME_BYTES {
        Ok(names.into_iter().map(|name| name + rest).collect())
    } else {
        Err(malformed())
    }
}

/// The hosts that one word names. An IPv6 address may stand in brackets, and must if slots follow it.
fn names_in(word: &str) -> Result<Vec<String>, String> {
    let slotted = word.rsplit_once(':').filter(|(_, slots)| slots.parse::<u32>().is_ok());
    let name = slotted.map_or(word, |(name, _)| name);
    let in_brackets = name.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    match in_brackets.unwrap_or(word).parse::<Ipv6Addr>() {
        Ok(address) => Ok(vec![address.to_string()]),
        Err(_) => expand(name),
    }
}

/// The words of a line that name hosts. Slurm's `NodeName=` names them too, and any other `key=value` is a setting of theirs.
fn host_words(line: &str) -> Result<Vec<&str>, String> {
    let mut depth = 0;
    let words = line.split('#').next().unwrap_or_default().split(|letter: char| {
        depth += i32::from(letter == '[') - i32::from(letter == ']');
        letter.is_whitespace() || letter == ',' && depth == 0
    });
    let mut hosts = Vec::new();
    let mut is_in_settings = false;
    for word in words.filter(|word| !word.is_empty()) {
        match word.split_once('=') {
            Some((key, value)) if key.eq_ignore_ascii_case("NodeName") => hosts.push(value),
            Some(_) if hosts.is_empty() => return Err(format!("{word:?} is a setting, and no host comes before it")),
            Some(_) => is_in_settings = line.trim_start().to_ascii_lowercase().starts_with("nodename="),
            // The commas of Slurm's `Features=a,b` part no hosts.
            None if is_in_settings => {}
            None => hosts.push(word),
        }
    }
    Ok(hosts)
}

/// Takes comments, blank lines, commas, ranges, and MPI's `slots=8` and `:8`. A host that is repeated counts once.
pub fn parse(text: &str) -> Result<Vec<String>, String> {
    parse_with(text, |_| false)
}

/// The same, and a word of which `is_literal` says so is taken as it stands, though no host could have that name.
pub fn parse_with(text: &str, is_literal: impl Fn(&str) -> bool) -> Result<Vec<String>, String> {
    let mut hosts = Vec::new();
    let mut seen = HashSet::new();
    let mut mentions = 0;
    for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
        let at_line = |cause| format!("line {number}: {cause}");
        for word in host_words(line).map_err(at_line)? {
            let names = if is_literal(word) { vec![word.to_owned()] } else { names_in(word).map_err(at_line)? };
            mentions += names.len();
            hosts.extend(names.into_iter().filter(|name| seen.insert(name.to_lowercase())));
            if hosts.len() > MOST_HOSTS {
                return Err(too_many());
            } else if mentions > MOST_MENTIONS {
                return Err(at_line(format!("with their repeats, there are more than {MOST_MENTIONS} names")));
            }
        }
    }
    Ok(hosts)
}

/// The place of the one host that goes by one of this node's names or addresses, with or without a domain.
pub fn find(hosts: &[String], own: &[String]) -> Option<usize> {
    let short = |name: &str| {
        let is_address = name.parse::<std::net::IpAddr>().is_ok();
        if is_address { name } else { name.split('.').next().unwrap_or(name) }.to_lowercase()
    };
    own.iter().find_map(|own| {
        let exact = hosts.iter().position(|host| host.eq_ignore_ascii_case(own));
        let alike = Vec::from_iter((0..hosts.len()).filter(|&rank| short(&hosts[rank]) == short(own)));
        exact.or(alike.first().copied().filter(|_| alike.len() == 1))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn host_files_are_read_as_people_write_them() {
        let text = "\u{feff}# rack 1\r\n\r\nnode[08-10,15] slots=8\r\n  a.example:8, 10.0.0.1  # spare\r\nNODE09\nr[1-2]n[1-2]";
        let expected =
            ["node08", "node09", "node10", "node15", "a.example", "10.0.0.1", "r1n1", "r1n2", "r2n1", "r2n2"];
        assert_eq!(parse(text).unwrap(), expected);
        for (text, cause) in
            [("a\nn[3-1]", "line 2"), ("n[1-4", "not a host"), ("a;b", "not a host"), ("n[0-999999999]", "more than")]
        {
            assert!(parse(text).unwrap_err().contains(cause), "{text}");
        }
    }

    #[test]
    fn no_host_is_dropped_in_silence_and_no_list_exhausts_the_reader() {
        assert_eq!(parse("NodeName=n[1-2] CPUs=8 Features=a,b\nn3 slots=8").unwrap(), ["n1", "n2", "n3"]);
        assert!(parse("n1\nhost=n2").unwrap_err().contains("line 2"));
        assert!(parse(&"n[1-16000]\n".repeat(300_000)).unwrap_err().contains("repeats"));
        for long in [format!("{}[1-16000]", "n".repeat(100_000)), format!("n[1-16000]{}", "n".repeat(1 << 20))] {
            assert!(parse(&long).is_err());
        }
    }

    #[test]
    fn ipv6_addresses_are_read_in_every_spelling() {
        let hosts = parse("fd00::1 slots=8\n[FD00:0:0:0:0:0:0:2]:8, [fd00::3]\nfd00:0::0001\nfd00::4:8").unwrap();
        assert_eq!(hosts, ["fd00::1", "fd00::2", "fd00::3", "fd00::4:8"]);
        assert_eq!(find(&hosts, &["fd00::2".into()]), Some(1));
    }

    #[test]
    fn a_node_finds_itself_by_name_or_address_and_never_by_a_guess() {
        let hosts = parse("a.rack1 a.rack2 b 10.0.0.7").unwrap();
        let found = ["a.rack2", "B.example", "10.0.0.7", "a", "10.1.1.1"].map(|own| find(&hosts, &[own.into()]));
        assert_eq!(found, [Some(1), Some(2), Some(3), None, None]);
    }
}
