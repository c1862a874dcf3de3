//! The training kernels, in plain loops.

use crate::abi::*;
use crate::gemm::{load, store};
use crate::kernels::{at, read};
use crate::node::Gpu;

/// The rows of a block of those that leave partial sums, and of attention. The products' tiles have it as both sides.
pub const BAND: u32 = 4;
pub const NAMES: [&str; 18] = [
    "embed",
    "word_gradients",
    "place_gradients",
    "norm",
    "norm_backward",
    "gelu",
    "column_sums",
    "fold",
    "start",
    "adamw",
    "sum_peers",
    "attend",
    "query_gradients",
    "key_gradients",
    "loss",
    "forward",
    "backward",
    "weights",
];

pub fn geometry(name: &str) -> Geometry {
    let is_banded = ["norm_backward", "column_sums", "attend", "query_gradients", "key_gradients"].contains(&name);
    Geometry {
        threads: 8,
        cluster: 1,
        tile_rows: if is_banded { BAND } else { 1 },
        tile_columns: BAND,
        ..Geometry::default()
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn add_scaled(sum: &mut [f64], factor: f64, term: &[f64]) {
    sum.iter_mut().zip(term).for_each(|(sum, term)| *sum += factor * term);
}

fn gelu(x: f64) -> f64 {
    0.5 * x * (1.0 + (0.797_884_560_802_865_4 * (x + 0.044_715 * x.powi(3))).tanh())
}

/// The mean and the reciprocal deviation.
fn moments(row: &[f64]) -> (f64, f64) {
    let mean = row.iter().sum::<f64>() / row.len() as f64;
    (mean, (dot(row, row) / row.len() as f64 - mean * mean + 1e-5).powf(-0.5))
}

struct Memory<'m>(&'m str);

impl Memory<'_> {
    /// Zeros at the address 0.
    fn get(&self, address: u64, count: u32) -> Vec<f64> {
        if address == 0 { vec![0.0; count as usize] } else { unsafe { load(self.0, address, count as usize) } }
    }

    fn put(&self, address: u64, values: &[f64]) {
        unsafe { store(self.0, address, values) }
    }

    fn put_partials(address: u64, pitch: u32, width: u32, values: &[f64]) {
        for (band, rows) in (0..).zip(values.chunks((BAND * width) as usize)) {
            let mut sums = vec![0.0; width as usize];
            rows.chunks(width as usize).for_each(|row| add_scaled(&mut sums, 1.0, row));
            Memory("fp32").put(address + 4 * band * u64::from(pitch), &sums);
        }
    }

    fn product(&self, gpu: &Gpu, turned: usize, args: GemmArgs) {
        let (Matrices { a, b, c, m, n, batch, .. }, k) = (args.matrices, args.matrices.k_bytes / 2);
        let (a, b, bias) = (self.get(a, batch * m * k), self.get(b, batch * n * k), self.get(args.bias, n));
        let place = |is_turned, matrix, side, row, step| {
            (matrix * side * k + if is_turned { step * side + row } else { row * k + step }) as usize
        };
        let element = |index: u32| {
            let (matrix, row, column) = (index / n / m, index / n % m, index % n);
            let terms = (0..k).map(|step| {
                a[place(turned == 2, matrix, m, row, step)] * b[place(turned > 0, matrix, n, column, step)]
            });
            terms.sum::<f64>() + bias[column as usize]
        };
        self.put(c, &Vec::from_iter((0..batch * m * n).map(element)));
        let is_on_wrong_sm = gpu.wrong_sm == Some(args.rotation);
        *unsafe { at::<u32>(c, (batch * m * n / 2) as usize) }.last_mut().unwrap() ^=
            args.fault.flip ^ u32::from(is_on_wrong_sm) << 2 ^ u32::from(gpu.subtly_wrong && turned == 2);
    }

    fn norm(&self, p: NormArgs, rows: u32) {
        let mut stream = self.get(p.before, rows * p.width);
        add_scaled(&mut stream, 1.0, &self.get(p.addend, rows * p.width));
        self.put(p.stream, &stream);
        let (gain, shift) = (&self.get(p.gain, p.width), &self.get(p.shift, p.width));
        let normed = stream.chunks(gain.len()).flat_map(|row| {
            let (mean, scale) = moments(row);
            (0..row.len()).map(move |i| (row[i] - mean) * scale * gain[i] + shift[i])
        });
        self.put(p.normed, &Vec::from_iter(normed));
    }

    fn norm_backward(&self, p: NormBackwardArgs, rows: u32) {
        let [stream, gradient, mut out] =
            [p.stream, p.gradient, p.upstream].map(|address| self.get(address, rows * p.width));
        let (gain, width, mut of_gain) = (self.get(p.gain, p.width), p.width as usize, Vec::new());
        for ((x, dy), out) in stream.chunks(width).zip(gradient.chunks(width)).zip(out.chunks_mut(width)) {
            let (mean, scale) = moments(x);
            let (x, scaled) = (
                Vec::from_iter(x.iter().map(|x| (x - mean) * scale)),
                Vec::from_iter(dy.iter().zip(&gain).map(|(dy, gain)| dy * gain)),
            );
            let (sum, along) = (scaled.iter().sum::<f64>(), dot(&scaled, &x));
            (0..width).for_each(|i| out[i] += scale * (scaled[i] - (sum + x[i] * along) / width as f64));
            of_gain.extend(dy.iter().zip(&x).map(|(dy, x)| dy * x));
        }
        self.put(p.out, &out);
        p.partials
            .into_iter()
            .zip([of_gain, gradient, out])
            .for_each(|(to, values)| Self::put_partials(to, p.pitch, p.width, &values));
    }

    /// Either the output, or all of the gradient.
    fn attention(&self, p: AttentionArgs, rows: u32, is_backward: bool) {
        let (width, sequence) = (64 * p.heads as usize, p.sequence as usize);
        let (qkv, gradient) = (self.get(p.qkv, 3 * 64 * rows), self.get(p.out_gradient, 64 * rows));
        let (mut out, mut of_qkv) = (vec![0.0; gradient.len()], vec![0.0; qkv.len()]);
        for (row, head) in (0..out.len() / width).flat_map(|row| (0..width).step_by(64).map(move |head| (row, head))) {
            let part =
                |row: usize, which: usize| (3 * row + which) * width + head..(3 * row + which) * width + head + 64;
            let (seen, own) = (row - row % sequence..=row, row * width + head..row * width + head + 64);
            let weights =
                Vec::from_iter(seen.clone().map(|other| (dot(&qkv[part(row, 0)], &qkv[part(other, 1)]) / 8.0).exp()));
            let weights = Vec::from_iter(seen.zip(weights.iter().map(|weight| weight / weights.iter().sum::<f64>())));
            weights.iter().for_each(|&(other, weight)| add_scaled(&mut out[own.clone()], weight, &qkv[part(other, 2)]));
            let dy = &gradient[own.clone()];
            for (other, weight) in weights {
                let slope = weight * (dot(dy, &qkv[part(other, 2)]) - dot(dy, &out[own.clone()])) / 8.0;
                add_scaled(&mut of_qkv[part(row, 0)], slope, &qkv[part(other, 1)]);
                add_scaled(&mut of_qkv[part(other, 1)], slope, &qkv[part(row, 0)]);
                add_scaled(&mut of_qkv[part(other, 2)], weight, dy);
            }
        }
        if is_backward { self.put(p.qkv_gradient, &of_qkv) } else { self.put(p.out, &out) }
    }

    fn tokens(&self, name: &str, p: TokenArgs) {
        let (tokens, row_bytes) = (unsafe { at::<u32>(p.tokens, p.count as usize) }, 2 * u64::from(p.width));
        let add = |to: u64, terms: [u64; 2]| {
            let [mut sum, term] = terms.map(|address| self.get(address, p.width));
            add_scaled(&mut sum, 1.0, &term);
            self.put(to, &sum);
        };
        for (index, &token) in (0..).zip(&*tokens) {
            let (row, word) = (p.rows + index * row_bytes, p.words + u64::from(token) * row_bytes);
            let place = p.places + index % u64::from(p.sequence) * row_bytes;
            match name {
                "embed" => add(row, [word, place]),
                "word_gradients" => add(word, [word, row]),
                "place_gradients" => add(place, [if index < p.sequence.into() { 0 } else { place }, row]),
                _ => {
                    let mut shares = Vec::from_iter(self.get(row, p.vocabulary).into_iter().map(f64::exp));
                    let total: f64 = shares.iter().sum();
                    Memory("fp32").put(p.losses + 4 * index, &[(total / shares[token as usize]).ln()]);
                    shares[token as usize] -= total;
                    shares.resize(p.width as usize, 0.0);
                    self.put(row, &Vec::from_iter(shares.iter().map(|share| share / total * f64::from(p.scale))));
                }
            }
        }
    }

    fn adamw(&self, gpu: &Gpu, p: AdamArgs) {
        let (floats, count) = (Memory("fp32"), p.count as u32);
        let [mut mean, mut variance] =
            [p.mean, p.variance].map(|address| floats.get(if p.is_first == 1 { 0 } else { address }, count));
        let mut master = if p.is_first == 1 { self.get(p.weights, count) } else { floats.get(p.master, count) };
        let ([first, second], corrections) = (p.betas.map(f64::from), p.corrections.map(f64::from));
        for (i, gradient) in
            self.get(p.gradient, count).into_iter().map(|gradient| gradient * f64::from(p.unscale)).enumerate()
        {
            (mean[i], variance[i]) =
                (first * mean[i] + (1.0 - first) * gradient, second * variance[i] + (1.0 - second) * gradient.powi(2));
            let step = mean[i] * corrections[0] / ((variance[i] * corrections[1]).sqrt() + f64::from(p.epsilon));
            master[i] -= f64::from(p.rate) * (if gpu.climbs { -step } else { step } + f64::from(p.decay) * master[i]);
        }
        self.put(p.weights, &master);
        [(p.master, master), (p.mean, mean), (p.variance, variance)]
            .iter()
            .for_each(|(address, values)| floats.put(*address, values));
    }

    fn map(&self, name: &str, p: MapArgs) {
        let count = p.rows * p.columns;
        match name {
            "gelu" => self.put(p.out, &Vec::from_iter(self.get(p.input, count).into_iter().map(gelu))),
            "fold" => {
                let mut sums = vec![0.0; p.columns as usize];
                Memory("fp32")
                    .get(p.partials, count)
                    .chunks(p.pitch as usize)
                    .for_each(|row| add_scaled(&mut sums, 1.0, row));
                self.put(p.out, &sums);
            }
            _ => {
                let slope = |x: f64| if p.input == 0 { 1.0 } else { (gelu(x + 1e-5) - gelu(x - 1e-5)) / 2e-5 };
                let gradient = Vec::from_iter(
                    self.get(p.out, count).into_iter().zip(self.get(p.input, count)).map(|(dy, x)| dy * slope(x)),
                );
                self.put(p.out, &gradient);
                Self::put_partials(p.partials, p.pitch, p.columns, &gradient);
            }
        }
    }
}

pub unsafe fn digest(p: SpanArgs) {
    let words = (0_u64..).zip(unsafe { &*at::<u64>(p.base, p.count as usize) });
    let sum = unsafe { &mut at::<u64>(p.digest, 1)[0] };
    *sum = words.fold(*sum, |sum, (place, &word)| sum.wrapping_add(random(word, place)));
}

pub unsafe fn run(gpu: &Gpu, name: &str, element: &str, blocks: u32, args: *const u8) {
    let (memory, rows) = (Memory(element), blocks * geometry(name).tile_rows);
    unsafe {
        match name {
            "forward" | "backward" | "weights" => {
                memory.product(gpu, usize::from(name != "forward") + usize::from(name == "weights"), read(args))
            }
            "norm" => memory.norm(read(args), rows),
            "norm_backward" => memory.norm_backward(read(args), rows),
            "attend" | "key_gradients" => memory.attention(read(args), rows, name != "attend"),
            "query_gradients" => {}
            "gelu" | "column_sums" | "fold" => memory.map(name, read(args)),
            "adamw" => memory.adamw(gpu, read(args)),
            "start" => {
                let p: SpanArgs = read(args);
                let value = |index| {
                    f64::from(p.mean)
                        + f64::from(p.deviation) * 3_f64.sqrt() * f64::from(random(p.seed, index) as i32)
                            / 2_f64.powi(31)
                };
                memory.put(p.base, &Vec::from_iter((0..p.count).map(value)));
            }
            "sum_peers" => {
                let p: PeerArgs = read(args);
                let mut sum = memory.get(0, p.bytes as u32 / 2);
                p.from.iter().for_each(|&from| add_scaled(&mut sum, 1.0, &memory.get(from, p.bytes as u32 / 2)));
                p.to.iter().filter(|&&to| to != 0).for_each(|&to| memory.put(to, &sum));
            }
            _ => memory.tokens(name, read(args)),
        }
    }
}
