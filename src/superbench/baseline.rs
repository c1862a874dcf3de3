//! Makes baseline.json from the results of many nodes.

use std::collections::BTreeMap;

use super::criteria::Criteria;
use super::pattern::Selection;
use super::rules::{Aggregate, Function};
use super::summary::{Pool, pools};
use super::{Baseline, DiagnosisRule, Results, SummaryRule, round};
use crate::stats::{mean, median};

/// Drops the samples that violate the rule against the mean of those that are left.
fn sift(values: &mut Vec<f64>, function: Function, criteria: &Criteria) {
    let violates = |value: f64, baseline: f64| match function {
        Function::Variance => baseline != 0.0 && criteria.holds(&[(value - baseline) / baseline]) != Some(false),
        _ => criteria.holds(&[value]) != Some(false),
    };
    // First go the few that are so good that, as the baseline, they would fail the typical node.
    if let Some(typical) = median(values.iter().copied()).filter(|_| function == Function::Variance)
        && 3 * values.iter().filter(|&&value| violates(typical, value)).count() <= values.len()
    {
        values.retain(|&value| !violates(typical, value));
    }
    while let Some(baseline) = mean(values).filter(|&mean| values.iter().any(|&value| violates(value, mean))) {
        values.retain(|&value| !violates(value, baseline));
    }
}

/// Sifts the pools by each rule in turn, and keeps only those that a rule takes.
fn fix_threshold(
    pools: &mut BTreeMap<String, Pool>,
    rules: &[DiagnosisRule],
    warnings: &mut Vec<String>,
) -> Result<(), String> {
    // A rule that was written for diagnosis names the ranks, which pooling takes away.
    let names = pools.iter().flat_map(|(name, pool)| pool.members.iter().chain([name]).cloned());
    let (names, mut taken) = (Vec::from_iter(names), std::collections::BTreeSet::new());
    for rule in rules {
        let Some((function @ (Function::Variance | Function::Value), text)) = &rule.test else { continue };
        let criteria = Criteria::parse(text, None).map_err(|problem| format!("rule {}: {problem}", rule.name))?;
        let selection = Selection::of(&rule.patterns, &names);
        warnings.extend(selection.warnings(&rule.name).map(|warning| warning + " that the summary rules take"));
        for (name, pool) in &mut *pools {
            if pool.members.iter().chain([name]).any(|name| selection.metrics.contains(name.as_str())) {
                sift(&mut pool.values, *function, &criteria);
                taken.insert(name.clone());
            }
        }
    }
    pools.retain(|name, _| taken.contains(name));
    Ok(())
}

/// The means, or with `diagnosis` the means of the samples that pass it. What `earlier` has stays as it is.
pub fn generate(
    results: &Results,
    summary: &[SummaryRule],
    diagnosis: Option<&[DiagnosisRule]>,
    earlier: Baseline,
    digits: usize,
    warnings: &mut Vec<String>,
) -> Result<Baseline, String> {
    let (mut all, mut spelled_out) = (BTreeMap::new(), Vec::new());
    for rule in summary {
        let mut pools = pools(results, rule, warnings);
        // Diagnosis would not find a name with a star in it.
        spelled_out.extend(pools.keys().filter(|_| matches!(rule.aggregate, Aggregate::Groups(_))).cloned());
        all.append(&mut pools);
    }
    diagnosis.map_or(Ok(()), |rules| fix_threshold(&mut all, rules, warnings))?;
    let mut baseline = BTreeMap::new();
    for (name, pool) in all {
        let Some(value) = mean(&pool.values) else {
            warnings.push(format!("{name} is left out, since no node has a value that passes"));
            continue;
        };
        let names = if spelled_out.contains(&name) { pool.members } else { vec![name] };
        baseline.extend(names.into_iter().map(|name| (name, round(value, digits))));
    }
    if baseline.is_empty() {
        return Err("the rules leave no metric for a baseline".into());
    }
    baseline.extend(earlier.0);
    Ok(Baseline(baseline))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_slow_nodes_nor_one_fast_sample_set_the_baseline() {
        let criteria = Criteria::parse("lambda x:x<-0.05", None).unwrap();
        for values in [
            &[100.0, 100.0, 100.0, 93.0, 50.0][..],
            &[100.0, 100.0, 100.0, 100.0, 200.0],
            &[100.0, 100.0, 50.0, 50.0, 50.0],
            &[100.0, 50.0],
        ] {
            let mut left = values.to_vec();
            sift(&mut left, Function::Variance, &criteria);
            assert_eq!(mean(&left), Some(100.0), "{values:?}");
        }
    }
}
