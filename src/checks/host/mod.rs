//! The checks of the host's processors and memory.

pub mod bandwidth;
pub mod burn;
pub mod cpu;

use serde::{Deserialize, Serialize};

use super::{Judgement, Settings};
use crate::gpu::{Cause, Error, Result};
use crate::node::{pin_to, usable_memory_bytes};
use crate::report::{Code, NODE};

/// Runs `work` on each of `cpus` at once. It is told its place in the list, and its CPU if it could be kept there.
fn on_each_cpu<T: Send>(cpus: &[usize], work: impl Fn(usize, Option<usize>) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let work = &work;
        let start = |(place, &cpu): (usize, &usize)| scope.spawn(move || work(place, pin_to(&[cpu]).then_some(cpu)));
        let threads: Vec<_> = cpus.iter().enumerate().map(start).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

/// The 64-bit words that each of `threads` may have: `wanted_bytes`, within a quarter of what is free.
fn words_per_thread(settings: &Settings, threads: usize, wanted_bytes: u64) -> Result<usize> {
    let unknown = || Error::new(Cause::Environment, "/proc/meminfo does not say how much memory is free");
    let all = settings.sizes.host_mib.map_or(wanted_bytes, |mib| u64::from(mib) << 20);
    Ok((all.min(usable_memory_bytes().ok_or_else(unknown)? / 4) as usize / 8 / threads).max(1024))
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct WrongWords {
    count: u64,
    /// The address, the expected value and the actual value of the first.
    first: Option<[u64; 3]>,
}

impl WrongWords {
    fn compare<T>(&mut self, stored: &T, expected: u64, actual: u64) {
        if expected != actual {
            self.count += 1;
            self.first.get_or_insert([std::ptr::from_ref(stored) as u64, expected, actual]);
        }
    }

    fn add(self, other: Self) -> Self {
        Self { count: self.count + other.count, first: self.first.or(other.first) }
    }

    fn judge(&self, out: &mut Judgement) {
        if let Some([address, expected, actual]) = self.first {
            let message = format!(
                "Wrong words in host memory: {}. Virtual address {address:#x} held {actual:#018x} and should hold {expected:#018x}.",
                self.count
            );
            out.find(Code::HostMemoryError, NODE, message);
        }
    }
}
