//! The matrix instructions. Which lane and register hold which element is read from the tables of AMD's calculator.

use std::collections::BTreeMap;
use std::sync::Arc;

use half::{bf16, f16};

use super::program::{Instruction, Run};
use super::wave::{Operand, Place, Wave};
use super::{Block, Outcome};
use crate::cuda::NODE;

const SIDE: usize = 16;

/// Where one element lies: its lane, its first bit in the run of registers, and its row and column.
type Layout = Vec<[usize; 4]>;

pub struct Shape {
    /// Of A, B and D.
    layouts: [Layout; 3],
    depth: usize,
    input_bits: usize,
    decode: fn(u64) -> f64,
    /// `f32`, `f64` or `i32`.
    output: String,
}

fn numbers(text: &str) -> Vec<usize> {
    text.split(|letter: char| !letter.is_ascii_digit()).filter_map(|digits| digits.parse().ok()).collect()
}

/// A column's heading is like `v1`, `v1.[15:8]` or `v[3:2]`.
fn table(file: &str) -> Result<Layout, String> {
    let path = format!("{}/{file}.csv", NODE.layouts);
    let text = std::fs::read_to_string(&path).map_err(|error| format!("{path}: {error}"))?;
    let mut rows = text.lines().skip(2).map(|line| line.split(',').skip(1));
    let first_bit = |heading: &str| match numbers(heading)[..] {
        [register, _, bit] => 32 * register + bit,
        [.., register] => 32 * register,
        [] => unreachable!(),
    };
    let bits = Vec::from_iter(rows.next().ok_or("an empty table")?.map(first_bit));
    let cells =
        rows.enumerate().flat_map(|(lane, cells)| cells.zip(&bits).map(move |(cell, &bit)| (lane, bit, numbers(cell))));
    Ok(cells.map(|(lane, bit, place)| [lane, bit, place[0], place[1]]).collect())
}

/// The instructions that CDNA 4 added have no table. Each is an older one whose lanes hold `factor` times as much of K,
/// which is the index at `k`.
fn widen(layout: Layout, k: usize, factor: usize, input_bits: usize) -> Layout {
    let held = layout.len() / 64;
    let copies = |element: [usize; 4]| {
        (0..factor).map(move |copy| {
            let mut wider = element;
            wider[1] += copy * held * input_bits;
            wider[k] = element[k] / held * held * factor + copy * held + element[k] % held;
            wider
        })
    };
    layout.into_iter().flat_map(copies).collect()
}

fn float8(bits: u64, fraction_bits: i32, bias: i32) -> f64 {
    let (exponent, fraction) = ((bits as i32 & 0x7f) >> fraction_bits, bits as i32 % (1 << fraction_bits));
    let magnitude =
        f64::from(fraction + (exponent.min(1) << fraction_bits)) * 2_f64.powi(exponent.max(1) - bias - fraction_bits);
    if bits & 0x80 == 0 { magnitude } else { -magnitude }
}

/// What would be minus zero is its NaN.
fn fnuz(bits: u64, fraction_bits: i32, bias: i32) -> f64 {
    if bits == 0x80 { f64::NAN } else { float8(bits, fraction_bits, bias) }
}

pub struct Shapes {
    architecture: &'static str,
    known: BTreeMap<(String, u32), Arc<Shape>>,
}

impl Shapes {
    pub fn new(architecture: &'static str) -> Self {
        Self { architecture, known: BTreeMap::new() }
    }

    /// `wide_exponents` counts the operands of an f8f6f4 instruction that are E5M2.
    pub fn get(&mut self, name: &str, wide_exponents: u32) -> Result<Arc<Shape>, String> {
        let key = (name.to_owned(), wide_exponents);
        if !self.known.contains_key(&key) {
            self.known.insert(key.clone(), Arc::new(self.read(name, wide_exponents)?));
        }
        Ok(self.known[&key].clone())
    }

    fn read(&self, name: &str, wide_exponents: u32) -> Result<Shape, String> {
        let (output, rest) = name["v_mfma_".len()..].split_once("_16x16x").ok_or("only 16 x 16 is known")?;
        let (depth, input) =
            (numbers(rest)[0], rest.trim_start_matches(|letter: char| letter.is_ascii_digit() || letter == '_'));
        let (input_bits, decode): (usize, fn(u64) -> f64) = match (input, wide_exponents, self.architecture) {
            ("f64", ..) => (64, f64::from_bits),
            ("f32", ..) => (32, |bits| f32::from_bits(bits as u32).into()),
            ("xf32", ..) => (32, |bits| f32::from_bits(bits as u32 & 0xffff_e000).into()),
            ("f16", ..) => (16, |bits| f16::from_bits(bits as u16).into()),
            ("bf16" | "bf16_1k", ..) => (16, |bits| bf16::from_bits(bits as u16).into()),
            ("i8", ..) => (8, |bits| (bits as i8).into()),
            ("fp8_fp8", _, "gfx942") => (8, |bits| fnuz(bits, 3, 8)),
            ("bf8_bf8", _, "gfx942") => (8, |bits| fnuz(bits, 2, 16)),
            ("f8f6f4", 0, _) => (8, |bits| float8(bits, 3, 7)),
            ("f8f6f4", 2, _) => (8, |bits| float8(bits, 2, 15)),
            _ => return Err("its inputs' type is unknown".into()),
        };
        let (file, factor) = match self.architecture {
            "gfx90a" => (format!("cdna2.{name}"), 1),
            _ => {
                let (older_depth, input) =
                    (depth.min(256 / input_bits), if input.contains("f8") { "fp8_fp8" } else { input });
                (format!("cdna3.v_mfma_{output}_16x16x{older_depth}_{input}"), depth / older_depth)
            }
        };
        let [a, b, d] = ["A", "B", "D"].map(|matrix| table(&format!("{file}.{matrix}")));
        let layouts = [widen(a?, 3, factor, input_bits), widen(b?, 2, factor, input_bits), d?];
        Ok(Shape { layouts, depth, input_bits, decode, output: output.into() })
    }
}

fn element(wave: &Wave, operand: &Operand, [lane, bit, ..]: [usize; 4], bits: usize) -> u64 {
    let word = |index: usize| u64::from(wave.vectors[operand.index() + bit / 32 + index][lane]);
    match operand.place {
        Place::Constant(narrow, wide) => [narrow.into(), wide][bits / 64],
        _ if bits == 64 => word(0) | word(1) << 32,
        _ => word(0) >> (bit % 32) & ((1 << bits) - 1),
    }
}

fn multiply(wave: &mut Wave, instruction: &Instruction, block: &mut Block) -> Outcome {
    let (shape, [d, a, b, c]) = (instruction.matrix.as_ref().unwrap(), &instruction.operands[..]) else {
        unreachable!()
    };
    // Both by K first.
    let [a, b] =
        [(a, &shape.layouts[0], [3, 2]), (b, &shape.layouts[1], [2, 3])].map(|(operand, layout, [k, other])| {
            let mut matrix = vec![[f64::NAN; SIDE]; shape.depth];
            layout.iter().for_each(|&at| {
                matrix[at[k]][at[other]] = (shape.decode)(element(wave, operand, at, shape.input_bits))
            });
            matrix
        });
    let mut products = [[0.0; SIDE]; SIDE];
    for (a, b) in a.iter().zip(&b) {
        for (row, a) in products.iter_mut().zip(a) {
            row.iter_mut().zip(b).for_each(|(sum, b)| *sum += a * b);
        }
    }
    let (bits, is_integer) = (if shape.output == "f64" { 64 } else { 32 }, shape.output == "i32");
    let sums = Vec::from_iter(shape.layouts[2].iter().map(|&at| {
        let (old, product) = (element(wave, c, at, bits), products[at[2]][at[3]]);
        match bits {
            64 => (f64::from_bits(old) + product).to_bits(),
            _ if is_integer => (old as u32).wrapping_add_signed(product as i32).into(),
            _ => ((f64::from(f32::from_bits(old as u32)) + product) as f32).to_bits().into(),
        }
    }));
    for (&[lane, bit, ..], sum) in shape.layouts[2].iter().zip(sums) {
        (0..bits / 32).for_each(|half| wave.vectors[d.index() + bit / 32 + half][lane] = (sum >> (32 * half)) as u32);
    }
    wave.vectors[d.index()][7] ^= u32::from(block.is_faulty) << 19;
    Ok(())
}

pub fn find(name: &str) -> Option<Run> {
    name.starts_with("v_mfma_").then_some(multiply)
}
