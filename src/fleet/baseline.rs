//! A profile whose floors come from the healthy nodes.

use std::collections::{BTreeMap, BTreeSet};

use super::digest::{Digest, Series};
use super::outliers::LEAST_LIMIT;
use crate::escape;
use crate::profile::{Floors, Profile};
use crate::run::Request;
use crate::stats::{median, rounded};

const LEAST_NODES: usize = 3;
/// For the speeds that depend on what else a host is doing.
const LOOSE_MARGIN: f64 = 0.1;
const DEVIATIONS: f64 = 5.0;

/// Below every healthy value, by enough that a healthy part passes again.
fn floor(values: &[f64], series: &Series) -> Option<f64> {
    let middle = median(values.iter().copied())?;
    let noise = 1.4826 * median(values.iter().map(|value| (value - middle).abs()))?;
    let margin = (DEVIATIONS * noise).max(middle * if series.rejects { LEAST_LIMIT } else { LOOSE_MARGIN });
    let floor = values.iter().map(|value| 0.995 * value).fold(middle - margin, f64::min);
    rounded(floor).parse().ok().filter(|&floor| floor > 0.0)
}

/// A profile has one floor for each metric, so it is made for the commonest suite and kind of node.
pub fn write<'d>(
    healthy: impl Iterator<Item = &'d [&'d Digest]>,
    series: &[Series],
    base: Option<&Profile>,
) -> Option<String> {
    let mut cohorts = BTreeMap::<_, Vec<&Digest>>::new();
    for digest in
        healthy.filter_map(|history| history.iter().rfind(|digest| !digest.is_fabric() && digest.is_evidence()))
    {
        let models = digest.items.iter().filter(|item| ["node", "gpu"].contains(&&*item.kind));
        let models = BTreeSet::from_iter(models.filter_map(|item| item.model.as_deref()));
        cohorts.entry((&digest.run.suite, models)).or_default().push(digest);
    }
    let ((suite, models), digests) = cohorts.into_iter().max_by_key(|(_, digests)| digests.len())?;
    let mut values = BTreeMap::<u32, Vec<f64>>::new();
    for sample in digests.iter().flat_map(|digest| &digest.samples) {
        values.entry(sample.series).or_default().push(sample.value.into());
    }

    let (request, mut floors) = (Request { profile: base.cloned(), ..Request::default() }, Floors::new());
    for (series, values) in values.iter().map(|(&place, values)| (&series[place as usize], values)) {
        // A floor would apply to each pair, and these are medians. Scratch disks and loopback say nothing of a node.
        let is_fit = !series.is_paired && !["host.disk", "net.plugin"].contains(&&*series.check);
        let is_floored =
            request.rates(&series.check).is_some_and(|rates| rates.iter().any(|name| **name == *series.name));
        if let Some(floor) = floor(values, series).filter(|_| is_fit && is_floored) {
            let lowest =
                floors.entry(series.check.to_string()).or_default().entry(series.name.to_string()).or_insert(floor);
            *lowest = floor.min(*lowest);
        }
    }
    let origin = format!("{} healthy nodes in the {suite} suite: {}", digests.len(), Vec::from_iter(models).join(", "));
    (digests.len() >= LEAST_NODES && !floors.is_empty())
        .then(|| format!("# Floors from {}.\n{}", escape::line(&origin), Profile::text_with_floors(base, floors)))
}
