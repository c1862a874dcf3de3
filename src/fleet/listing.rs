//! Adds to the judged nodes those that the manifest lacks a report for, and those whose reports do not verify.

use std::collections::HashMap;

use super::gather::Damaged;
use super::identity::{is_named, short};
use super::reconcile::Reconciled;
use super::{Node, Standing};

/// Marks the nodes that were ordered, and adds those that are missing. With no manifest, all were ordered.
pub fn mark_expected(nodes: &mut Vec<Node>, reconciled: Option<Reconciled>) {
    let Some(Reconciled { mut entries, missing }) = reconciled else {
        return nodes.iter_mut().for_each(|node| node.expected = true);
    };
    for (index, node) in nodes.iter_mut().enumerate() {
        let Some((entry, remarks)) = entries.remove(&index) else {
            node.remarks.insert(0, "it is not on the list".into());
            continue;
        };
        node.expected = true;
        node.rack.clone_from(&entry.rack);
        node.position.clone_from(&entry.position);
        node.remarks.splice(..0, remarks);
    }
    nodes.extend(missing.into_iter().map(|entry| Node {
        name: entry.host.as_ref().or(entry.serials.first()).cloned().unwrap_or_default(),
        serial: entry.serials.first().cloned(),
        rack: entry.rack.clone(),
        position: entry.position.clone(),
        expected: true,
        reasons: vec!["it has no report".into()],
        ..Node::default()
    }));
}

/// A report that does not verify may be a failure that someone wanted gone, so it taints the others of its node.
/// `are_all_expected` says whether a node that only such a report names counts as ordered.
pub fn distrust_damaged(nodes: &mut Vec<Node>, damaged: &[Damaged], are_all_expected: bool) {
    let names = |node: &Node| Vec::from_iter([&node.name].into_iter().chain(&node.former_names).cloned());
    let mut directory = HashMap::<String, Vec<(usize, String)>>::new();
    for (index, node) in nodes.iter().enumerate().filter(|_| !damaged.is_empty()) {
        names(node)
            .into_iter()
            .for_each(|name| directory.entry(short(&name).to_lowercase()).or_default().push((index, name)));
    }
    for Damaged { problem, node } in damaged {
        let Some(name) = node else { continue };
        let alike = directory.entry(short(name).to_lowercase()).or_default();
        if !alike.iter().any(|(_, own)| is_named(own, name)) {
            alike.push((nodes.len(), name.clone()));
            nodes.push(Node { name: name.clone(), expected: are_all_expected, ..Node::default() });
        }
        for &(index, _) in alike.iter().filter(|(_, own)| is_named(own, name)) {
            let node = &mut nodes[index];
            if node.standing == Standing::Missing {
                node.reasons.clear();
            }
            node.standing = Standing::Untrusted;
            node.is_suspect = true;
            node.reasons.insert(0, format!("{} does not verify: {}", problem.path, problem.problem));
        }
    }
}
