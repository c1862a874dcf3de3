//! Host memory bandwidth, as STREAM's triad counts it, with the result checked.

use std::hint::black_box;
use std::sync::Barrier;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{WrongWords, on_each_cpu, words_per_thread};
use crate::checks::{Check, Context, Judgement, Needs, Settings, Subject, names};
use crate::gpu::Result;
use crate::gpu::abi::random;
use crate::gpu::timing::Rate;
use crate::node::allowed_cpus;
use crate::report::{Keep, NODE};

pub const CHECK: Check = Check {
    id: "host.memory-bandwidth",
    about: "the triad a = b + s * c over all CPUs",
    needs: Needs::Host,
    seconds: |settings, _| 0.4 + 0.04 * f64::from(passes(settings)),
    rates: |_| names(["triad"]),
    measure,
    judge,
};

/// Several times any CPU's share of the caches.
const BYTES_PER_CPU: u64 = 64 << 20;
const LEAST_BYTES: u64 = 768 << 20;

#[derive(Serialize, Deserialize)]
struct Reading {
    rate: Rate,
    wrong: WrongWords,
}

fn passes(settings: &Settings) -> u32 {
    if settings.quick { 5 } else { 15 }
}

fn measure(settings: &Settings, context: &Context) -> Result<()> {
    let cpus = allowed_cpus();
    let length = words_per_thread(settings, cpus.len(), LEAST_BYTES.max(BYTES_PER_CPU * cpus.len() as u64))? / 3;
    let (barrier, origin) = (Barrier::new(cpus.len()), Instant::now());
    let results = on_each_cpu(&cpus, |place, _| {
        // Whole numbers, so that integers give the answer. Each thread is the first to touch its own memory.
        let input = |which: u64, index: usize| random(settings.seed ^ which, index as u64) >> 20;
        let [mut a, b, c] =
            [0, 1, 2].map(|which| (0..length).map(|index| input(which, index) as f64).collect::<Vec<f64>>());
        let pass = |factor: u32| {
            barrier.wait();
            let start = origin.elapsed().as_secs_f64();
            a.iter_mut().zip(&b).zip(&c).for_each(|((a, b), c)| *a = b + f64::from(factor) * c);
            black_box(&mut a);
            (start, origin.elapsed().as_secs_f64())
        };
        let spans: Vec<(f64, f64)> = (1..=passes(settings)).map(pass).collect();
        a[length / 2] += f64::from(settings.plant && place == 0);
        let mut wrong = WrongWords::default();
        for (index, stored) in a.iter().enumerate() {
            let expected = input(1, index) + u64::from(passes(settings)) * input(2, index);
            wrong.compare(stored, (expected as f64).to_bits(), stored.to_bits());
        }
        (spans, wrong)
    });

    let rate = |pass: usize| {
        let spans = results.iter().map(|(spans, _)| spans[pass]);
        let (start, end) = spans.fold((f64::MAX, 0.0), |(start, end), span| (span.0.min(start), span.1.max(end)));
        (24 * length * cpus.len()) as f64 / 1e9 / (end - start).max(1e-9)
    };
    let rate = Rate::median_of((0..passes(settings) as usize).map(rate).collect());
    context
        .report(&Reading { rate, wrong: results.iter().fold(WrongWords::default(), |all, (_, wrong)| all.add(*wrong)) })
}

fn judge(reading: Value, _: &Subject) -> serde_json::Result<Judgement> {
    let (Reading { rate, wrong }, mut out) = (serde_json::from_value(reading)?, Judgement::default());
    out.metric(NODE, "triad", rate.value, "GB/s", Keep::Lowest).samples = rate.samples;
    wrong.judge(&mut out);
    Ok(out)
}
