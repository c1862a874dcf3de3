//! Holds every node to the rules.

use std::collections::{BTreeMap, BTreeSet};

use super::criteria::{Criteria, Stored};
use super::pattern::{Selection, benchmark, rank};
use super::rules::Function;
use super::table::{Cell, Table};
use super::{Baseline, DiagnosisRule, Results};

const MISSING: &str = "FailedTest";
/// The benchmarks that run once on each GPU.
const ON_EACH_GPU: [&str; 9] = [
    "kernel-launch",
    "gemm-flops",
    "mem-bw",
    "cublaslt-gemm",
    "hipblaslt-gemm",
    "cublas-function",
    "cudnn-function",
    "ort-inference",
    "tensorrt-inference",
];
/// A larger number after a colon is not a rank.
const MOST_RANKS: usize = 64;

/// The metrics of the results, and those of the ranks that no node reported. Nothing in SuperBench's files says how
/// many GPUs a node has, so without `gpus` it is the most ranks seen, rounded up to a power of two.
fn expected_metrics(results: &Results, baseline: &Baseline, gpus: Option<usize>) -> Vec<String> {
    let ranked = |metric| rank(metric).filter(|&(_, rank)| rank < MOST_RANKS);
    let mut families = BTreeMap::new();
    for (family, rank) in results.metrics.iter().map(String::as_str).filter_map(ranked) {
        let ranks = families.entry(family).or_insert(0);
        *ranks = (rank + 1).max(*ranks);
    }
    let in_baseline = baseline.0.keys().map(String::as_str).filter_map(ranked).map(|(family, rank)| (family, rank + 1));
    let is_per_gpu = |family: &str| ON_EACH_GPU.contains(&benchmark(family));
    let seen = families.clone().into_iter().chain(in_baseline).filter(|(family, _)| is_per_gpu(family));
    let gpus = gpus.or(seen.map(|(_, ranks)| ranks.next_power_of_two()).max());
    let all = families.iter().flat_map(|(family, &ranks)| {
        let gpus = gpus.unwrap_or(ranks.next_power_of_two());
        // Other ranks count NICs or sockets, of which there may be half as many.
        let expected = if is_per_gpu(family) || 2 * ranks > gpus { gpus } else { ranks };
        (0..expected).map(move |rank| format!("{family}:{rank}"))
    });
    results.metrics.iter().cloned().chain(all.filter(|metric| results.column(metric).is_none())).collect()
}

struct Subject {
    name: String,
    column: Option<usize>,
    /// For a variance.
    baseline: Option<f64>,
    /// Its place among the metrics that any rule takes.
    place: usize,
}

struct Bound<'r> {
    rule: &'r DiagnosisRule,
    test: Option<(Function, &'r str, Criteria)>,
    subjects: Vec<Subject>,
    idle: Vec<String>,
}

#[derive(Default)]
struct Outcome {
    violates: bool,
    /// Something that a rule asks for is absent, or cannot be computed.
    lacks: bool,
    categories: BTreeSet<String>,
    details: Vec<String>,
    /// For each metric that a rule takes: what was judged, and whether it violates.
    cells: Vec<(Cell, bool)>,
}

impl Outcome {
    fn lack(&mut self, what: &str) {
        self.lacks = true;
        self.categories.insert(MISSING.into());
        self.details.push(format!("{what}_miss"));
    }

    fn violate(&mut self, rule: &DiagnosisRule, detail: String) {
        self.details.push(detail);
        if !rule.store {
            self.violates = true;
            self.categories.insert(rule.category.clone());
        }
    }

    fn is_accepted(&self) -> bool {
        !self.violates && !self.lacks
    }

    fn texts(&self) -> [String; 2] {
        [Vec::from_iter(self.categories.iter().cloned()).join(","), self.details.join(",")]
    }
}

impl Bound<'_> {
    fn apply(&self, value_of: impl Fn(usize) -> Option<f64>, stored: &mut Vec<f64>, outcome: &mut Outcome) {
        self.idle.iter().for_each(|pattern| outcome.lack(pattern));
        let mut violations = 0;
        for Subject { name, column, baseline, place } in &self.subjects {
            let value = column.and_then(&value_of);
            if value.is_none() {
                outcome.lack(name);
            }
            let Some((_, text, criteria)) = &self.test else {
                stored.push(value.unwrap_or(f64::NAN));
                continue;
            };
            let Some(value) = value else { continue };
            let judged = baseline.map_or(value, |baseline| (value - baseline) / baseline);
            let violates = criteria.holds(&[judged]) != Some(false);
            let cell = if baseline.is_some() { Cell::Share(judged) } else { Cell::Number(judged) };
            outcome.cells[*place] = (cell, violates || outcome.cells[*place].1);
            if violates {
                violations += 1;
                let figures = baseline.map_or(format!("VAL: {value:.4}"), |baseline| {
                    format!("B/L: {baseline:.4} VAL: {value:.4} VAR: {:.2}%", 100.0 * judged)
                });
                outcome.violate(self.rule, format!("{name}({figures} Rule:{text})"));
            }
        }
        if let Some((Function::MultiRules, text, criteria)) = &self.test {
            match criteria.holds(stored) {
                Some(true) => {
                    violations = 1;
                    outcome.violate(self.rule, format!("{}:{text}", self.rule.name));
                }
                Some(false) => {}
                None => outcome.lack(&self.rule.name),
            }
        }
        stored.extend((self.rule.store && self.test.is_some()).then_some(f64::from(violations)));
    }
}

fn subject(name: &str, place: usize, results: &Results, baseline: Option<&Baseline>) -> Result<Subject, String> {
    let (column, name) = (results.column(name), name.to_owned());
    let baseline = match baseline.filter(|_| results.values(&name).next().is_some()).map(|all| all.of(&name)) {
        Some(None) => return Err(format!("it needs a baseline for {name}, and --baseline-file gives none")),
        Some(Some(0.0)) => return Err(format!("the baseline of {name} is 0, so no variance can be computed")),
        found => found.flatten(),
    };
    Ok(Subject { name, column, baseline, place })
}

pub struct Diagnosis<'r> {
    results: &'r Results,
    /// Those that any rule takes, sorted.
    metrics: Vec<String>,
    outcomes: Vec<Outcome>,
    pub warnings: Vec<String>,
}

impl<'r> Diagnosis<'r> {
    pub fn new(
        results: &'r Results,
        rules: &[DiagnosisRule],
        baseline: &Baseline,
        gpus: Option<usize>,
    ) -> Result<Self, String> {
        let expected = expected_metrics(results, baseline, gpus);
        let selections = Vec::from_iter(rules.iter().map(|rule| Selection::of(&rule.patterns, &expected)));
        let metrics = BTreeSet::from_iter(selections.iter().flat_map(|selection| selection.metrics.iter().copied()));
        let metrics = Vec::from_iter(metrics);
        let (mut bound, mut stored, mut warnings) = (Vec::new(), Vec::<Stored>::new(), Vec::new());
        for (rule, selection) in rules.iter().zip(selections) {
            let named = |problem: String| format!("rule {}: {problem}", rule.name);
            let test = rule.test.as_ref().map(|(function, text)| {
                let criteria = Criteria::parse(text, (*function == Function::MultiRules).then_some(&stored));
                criteria.map(|criteria| (*function, text.as_str(), criteria))
            });
            let test = test.transpose().map_err(named)?;
            let baseline = matches!(test, Some((Function::Variance, ..))).then_some(baseline);
            let subjects = selection.metrics.iter();
            let subjects =
                subjects.map(|name| subject(name, metrics.partition_point(|other| other < name), results, baseline));
            let subjects: Vec<Subject> = subjects.collect::<Result<_, _>>().map_err(named)?;
            if rule.store {
                let names = test.is_none().then(|| Vec::from_iter(subjects.iter().map(|subject| subject.name.clone())));
                let start = stored.last().map_or(0, |last| last.inputs.end);
                let inputs = start..start + names.as_ref().map_or(1, Vec::len);
                stored.push(Stored { rule: rule.name.clone(), inputs, metrics: names });
            }
            warnings.extend(selection.warnings(&rule.name).map(|warning| warning + ", so no node is accepted"));
            bound.push(Bound { rule, test, subjects, idle: selection.idle });
        }
        warnings.extend(metrics.iter().find(|metric| results.column(metric).is_none()).map(|metric| {
            format!("no node reported the rank of {metric}; if the nodes are whole, give their count with --gpus")
        }));

        let judge = |node| {
            let mut outcome = Outcome { cells: vec![(Cell::Gap, false); metrics.len()], ..Outcome::default() };
            let mut stored = Vec::new();
            bound.iter().for_each(|rule| rule.apply(|column| results.value(node, column), &mut stored, &mut outcome));
            outcome.details.sort();
            outcome.details.dedup();
            outcome
        };
        let outcomes = (0..results.nodes.len()).map(judge).collect();
        Ok(Self { results, metrics: metrics.into_iter().map(String::from).collect(), outcomes, warnings })
    }

    /// How many nodes violate a rule, and how many others lack something that a rule asks for.
    pub fn counts(&self) -> (usize, usize) {
        let violating = self.outcomes.iter().filter(|outcome| outcome.violates).count();
        (violating, self.outcomes.iter().filter(|outcome| !outcome.is_accepted()).count() - violating)
    }

    /// The nodes that are not accepted, with what was judged.
    pub fn defective(&self) -> Table {
        let nodes = self.results.nodes.iter().zip(&self.outcomes).filter(|(_, outcome)| !outcome.is_accepted());
        let mut nodes = Vec::from_iter(nodes.map(|(node, outcome)| (outcome.texts(), node, &outcome.cells)));
        nodes.sort_by(|a, b| b.0.cmp(&a.0));
        let lead = ["index", "Category", "Defective Details"].map(String::from);
        let mut table = Table::new("Not Accept", [&lead[..], &self.metrics].concat(), Vec::new());
        for ([category, details], node, cells) in nodes {
            let violating = (lead.len()..).zip(cells).filter(|(_, (_, violates))| *violates);
            table.marked.extend(violating.map(|(column, _)| (table.rows.len(), column)));
            let texts = [node.clone(), category, details].map(Cell::Text);
            table.rows.push(texts.into_iter().chain(cells.iter().map(|(cell, _)| cell.clone())).collect());
        }
        table
    }

    /// Every node, with all its values.
    pub fn all(&self) -> Table {
        let lead = ["index", "Accept", "Number Of Issues", "Category", "Defective Details"].map(String::from);
        let row = |(node, outcome): (usize, &Outcome)| {
            let (accepted, name) = (outcome.is_accepted(), self.results.nodes[node].clone());
            let issues = if accepted { 0 } else { outcome.details.len() };
            let texts = outcome.texts().map(|text| if accepted { Cell::Gap } else { Cell::Text(text) });
            let lead = [Cell::Text(name), Cell::Flag(accepted), Cell::Number(issues as f64)];
            lead.into_iter().chain(texts).chain(self.results.cells(node)).collect()
        };
        let rows = self.outcomes.iter().enumerate().map(row).collect();
        Table::new("Not Accept", [&lead[..], &self.results.metrics].concat(), rows)
    }
}

/// The names that the columns have in diagnosis_summary.json.
pub fn name_for_json(table: &mut Table) {
    for name in &mut table.header {
        *name = match name.as_str() {
            "Accept" => "diagnosis/accept",
            "Number Of Issues" => "diagnosis/issue_num",
            "Category" => "diagnosis/category",
            "Defective Details" => "diagnosis/issue_details",
            _ => continue,
        }
        .into();
    }
}
