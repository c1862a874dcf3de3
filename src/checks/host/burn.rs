//! The host's share of a burn-in: every CPU alternates checked arithmetic with checked passes over memory.

use std::hint::black_box;
use std::sync::mpsc;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::cpu::Tally;
use super::{WrongWords, on_each_cpu, words_per_thread};
use crate::checks::{CHECKED_LOAD, Check, Context, Judgement, Needs, Settings, Subject};
use crate::gpu::Result;
use crate::gpu::abi::random;
use crate::node::allowed_cpus;
use crate::report::{Keep, NODE};

pub const CHECK: Check = Check {
    id: "host.burn",
    about: "checked load on all CPUs and on host memory, beside the GPUs' burn",
    needs: Needs::Host,
    seconds: |settings, _| 1.0 + settings.phase_seconds,
    rates: |_| Vec::new(),
    measure,
    judge,
};

/// More would take long to map and unmap at every phase.
const MOST_BYTES: u64 = 64 << 30;
const WORDS_PER_STEP: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
enum Reading {
    Errors(Tally, WrongWords),
    Loaded { seconds: f64, gigabytes: f64 },
}

/// Returns the bytes that it checked. Sends its errors when they begin and when it ends.
fn burn(
    settings: &Settings,
    words: usize,
    mut tally: Tally,
    plant: bool,
    running: impl Fn() -> bool,
    send: impl Fn(Reading),
) -> u64 {
    let seed = settings.seed ^ tally.cpu.unwrap_or(0) as u64;
    let value = |pass: u64, index: usize| random(seed.wrapping_add(pass), index as u64);
    let mut memory: Vec<u64> = (0..words).map(|index| value(0, index)).collect();
    memory[0] ^= u64::from(plant);
    let (mut wrong, mut checked_bytes, mut clean) = (WrongWords::default(), 0, true);
    for (pass, start) in (0..).flat_map(|pass| (0..words).step_by(WORDS_PER_STEP).map(move |start| (pass, start))) {
        for (word, index) in black_box(&mut memory[start..]).iter_mut().take(WORDS_PER_STEP).zip(start..) {
            wrong.compare(word, value(pass, index), *word);
            *word = value(pass + 1, index);
        }
        checked_bytes += 8 * WORDS_PER_STEP.min(words - start) as u64;
        tally.round(seed, plant);
        let (erred, ended) = (wrong.count + tally.wrong_elements > 0, !running());
        if erred && (clean || ended) {
            clean = false;
            send(Reading::Errors(tally.clone(), wrong));
        }
        if ended {
            break;
        }
    }
    checked_bytes
}

fn measure(settings: &Settings, context: &Context) -> Result<()> {
    // The threads that feed the GPUs must never wait for this load.
    let _ = rustix::process::nice(19);
    let cpus = allowed_cpus();
    let words = words_per_thread(settings, cpus.len(), MOST_BYTES)?;
    let (started, (sender, errors)) = (Instant::now(), mpsc::channel());
    let running = || started.elapsed().as_secs_f64() < settings.phase_seconds;
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let send = |reading| _ = sender.send(reading);
            let work = |place, cpu| {
                burn(settings, words, Tally { cpu, ..Tally::default() }, settings.plant && place == 0, running, send)
            };
            let gigabytes = on_each_cpu(&cpus, work).iter().sum::<u64>() as f64 / 1e9;
            send(Reading::Loaded { seconds: started.elapsed().as_secs_f64(), gigabytes });
        });
        errors.iter().try_for_each(|reading| context.report(&reading))
    })
}

fn judge(reading: Value, _: &Subject) -> serde_json::Result<Judgement> {
    let mut out = Judgement::default();
    match serde_json::from_value(reading)? {
        Reading::Errors(tally, wrong) => {
            tally.judge(&mut out);
            wrong.judge(&mut out);
        }
        Reading::Loaded { seconds, gigabytes } => {
            out.metric(NODE, CHECKED_LOAD, seconds, "s", Keep::Sum);
            out.metric(NODE, "memory_checked", gigabytes, "GB", Keep::Sum);
        }
    }
    Ok(out)
}
