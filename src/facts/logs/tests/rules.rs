//! Every rule has a planted fault that it finds, and no rule fires on a healthy server's lines.

use super::{FORMS, in_form, summary};
use crate::facts::logs::phrase::marked_sets;
use crate::facts::logs::prefix::Line;
use crate::facts::logs::rules::{self, Role, SETS, SetMask};
use crate::facts::logs::{EventCode, XidClass, xid_class};

#[test]
fn every_rule_is_the_first_to_fit_its_example() {
    assert!(SETS.len() <= SetMask::BITS as usize);
    for set in SETS.iter() {
        assert!(!set.source.is_empty());
        for rule in &set.rules {
            let example = &rule.example;
            let found = rules::find(&Line::parse(example), marked_sets(example.as_bytes()));
            let found = found.filter(|found| std::ptr::eq(found.rule, rule)).expect(example);
            if matches!(rule.role, Role::Event | Role::Recovered | Role::LinkUp | Role::ApeiStart) {
                let notice = found.notice();
                assert_ne!(notice.code, EventCode::Name(""), "{example}");
                assert!(!notice.meaning.is_empty() && !notice.action.is_empty(), "{example}");
            }
        }
    }
}

#[test]
fn every_example_reads_the_same_in_every_form_and_is_nothing_when_quoted() {
    let is_the_kernels = |example: &&String| !example.contains("[tid") && !example.contains(" -> ");
    for example in SETS.iter().flat_map(|set| &set.rules).map(|rule| &rule.example).filter(is_the_kernels) {
        let expected = summary(example);
        for form in FORMS {
            assert_eq!(summary(&format!("{form}{example}")), expected, "{form}{example}");
        }
        assert_eq!(summary(&format!("Oct  1 10:00:00 node1 agent[7]: saw {example}")), "", "{example}");
    }
}

#[test]
fn a_healthy_boot_and_shutdown_are_clean_in_every_form() {
    let lines = include_str!("healthy.log").replace('\n', "|");
    for form in FORMS {
        assert_eq!(summary(&in_form(form, &lines, "\n")), "", "{form}");
    }
}

#[test]
fn an_xid_that_the_catalogue_says_to_ignore_blames_no_hardware() {
    for number in [14, 37, 38, 43, 44, 63, 66, 67, 92, 93, 106, 107, 108, 121, 137, 141, 152, 153, 157, 160, 161] {
        assert_ne!(xid_class(number).0, XidClass::Hardware, "{number}");
    }
}
