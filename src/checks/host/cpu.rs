//! Floating-point matrix products on every CPU, checked against integer arithmetic.

use std::hint::black_box;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::on_each_cpu;
use crate::checks::{Check, Context, Judgement, Needs, Settings, Subject, names};
use crate::gpu::Result;
use crate::gpu::abi::random;
use crate::node::allowed_cpus;
use crate::report::{Code, Keep, NODE};

pub const CHECK: Check = Check {
    id: "host.cpu",
    about: "checked arithmetic on every CPU",
    needs: Needs::Host,
    seconds: |settings, _| seconds(settings),
    rates: |_| names(["fp64"]),
    measure,
    judge,
};

/// Three matrices of this side fit in any core's L2.
const SIDE: usize = 64;
const PRODUCTS_PER_ROUND: u32 = 32;

type Matrix<T> = [[T; SIDE]; SIDE];

/// What one CPU did.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    pub cpu: Option<usize>,
    pub products: u64,
    pub wrong_elements: u64,
    pub wrong_bits: u64,
}

fn seconds(settings: &Settings) -> f64 {
    settings.seconds(0.3, 1.5)
}

fn multiply<T: Copy + Default + std::ops::Mul<Output = T> + std::ops::AddAssign>(
    a: &Matrix<T>,
    b: &Matrix<T>,
) -> Matrix<T> {
    a.map(|a_row| {
        let mut sums = [T::default(); SIDE];
        for (&factor, b_row) in a_row.iter().zip(b) {
            sums.iter_mut().zip(b_row).for_each(|(sum, &value)| *sum += factor * value);
        }
        sums
    })
}

impl Tally {
    /// The entries are whole numbers of 23 bits, so the sums fill a double's 53 and are still exact.
    pub fn round(&mut self, seed: u64, plant: bool) {
        let entry = |index: usize| (random(seed.wrapping_add(self.products), index as u64) >> 41) as i64 + 1;
        let [a, b]: [Matrix<i64>; 2] = [0, 1].map(|which| {
            std::array::from_fn(|row| std::array::from_fn(|column| entry((which * SIDE + row) * SIDE + column)))
        });
        let [expected, a, b] = [multiply(&a, &b), a, b].map(|matrix| matrix.map(|row| row.map(|value| value as f64)));
        for _ in 0..PRODUCTS_PER_ROUND {
            let mut product = multiply(black_box(&a), black_box(&b));
            product[7][9] = f64::from_bits(product[7][9].to_bits() ^ u64::from(plant) << 3);
            for (actual, expected) in product.as_flattened().iter().zip(expected.as_flattened()) {
                let difference = actual.to_bits() ^ expected.to_bits();
                self.wrong_elements += u64::from(difference != 0);
                self.wrong_bits |= difference;
            }
            self.products += 1;
        }
    }

    pub fn judge(&self, out: &mut Judgement) {
        if self.wrong_elements > 0 {
            let part = self.cpu.map_or(NODE.to_owned(), |cpu| format!("cpu:{cpu}"));
            let (wrong, products, bits) = (self.wrong_elements, self.products, self.wrong_bits);
            let message =
                format!("{wrong} elements were wrong in {products} FP64 matrix products, in the bits {bits:#018x}.");
            out.find(Code::WrongAnswer, &part, message);
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Reading {
    tallies: Vec<Tally>,
    seconds: f64,
}

fn measure(settings: &Settings, context: &Context) -> Result<()> {
    let started = Instant::now();
    let tallies = on_each_cpu(&allowed_cpus(), |place, cpu| {
        let mut tally = Tally { cpu, ..Tally::default() };
        while tally.products == 0 || started.elapsed().as_secs_f64() < seconds(settings) {
            tally.round(settings.seed, settings.plant && place == 0);
        }
        tally
    });
    context.report(&Reading { tallies, seconds: started.elapsed().as_secs_f64() })
}

fn judge(reading: Value, _: &Subject) -> serde_json::Result<Judgement> {
    let (Reading { tallies, seconds }, mut out) = (serde_json::from_value(reading)?, Judgement::default());
    let products: u64 = tallies.iter().map(|tally| tally.products).sum();
    out.metric(NODE, "fp64", products as f64 * 2e-9 * SIDE.pow(3) as f64 / seconds, "GFLOP/s", Keep::Lowest);
    out.metric(NODE, "cpus_checked", tallies.len() as f64, "CPUs", Keep::Lowest);
    tallies.iter().for_each(|tally| tally.judge(&mut out));
    if tallies.iter().any(|tally| tally.cpu.is_none()) {
        out.find(Code::Untested, NODE, "Threads could not be kept on their CPUs, so some CPUs may have done no work.");
    }
    Ok(out)
}
