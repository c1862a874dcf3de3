//! VGG, an LSTM and GPT-2 small, in SuperBench's sizes. Each layer is added to the graph and computed on the CPU at once,
//! which gives the answer that the runtime is held to.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::graph::Attribute::{Int, Ints};
use super::graph::{Built, Graph, Precision, Tensor};

const CLASSES: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Model {
    Vgg11,
    Vgg13,
    Vgg16,
    Vgg19,
    Lstm,
    Gpt2Small,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sizes {
    pub batch: usize,
    pub sequence: usize,
    /// The side of an image: a multiple of 32.
    pub image: usize,
}

/// `a` has rows of `k`, and `b` has `k` rows.
fn multiply(a: &[f32], b: &[f32], k: usize) -> Vec<f32> {
    const ROWS_AT_ONCE: usize = 8;
    let (rows, n) = (a.len() / k, b.len() / k);
    let (mut out, band) =
        (vec![0.0; rows * n], rows.div_ceil(std::thread::available_parallelism().map_or(1, usize::from)));
    std::thread::scope(|scope| {
        for (out, a) in out.chunks_mut(band * n).zip(a.chunks(band * k)) {
            scope.spawn(move || {
                for (out, a) in out.chunks_mut(ROWS_AT_ONCE * n).zip(a.chunks(ROWS_AT_ONCE * k)) {
                    for (step, b) in b.chunks(n).enumerate() {
                        for (out, a) in out.chunks_mut(n).zip(a.chunks(k)) {
                            let factor = a[step];
                            out.iter_mut().zip(b).for_each(|(sum, b)| *sum += factor * b);
                        }
                    }
                }
            });
        }
    });
    out
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    // Several sums at once, or each addition would wait for the last.
    let pairs = a.as_chunks::<16>().0.iter().zip(b.as_chunks::<16>().0);
    pairs.fold([0.0; 16], |sums, (a, b)| std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane])).iter().sum()
}

impl Graph {
    /// `b` is repeated to the length of `a`.
    fn combine(&mut self, operation: &str, a: &Tensor, b: &Tensor, each: fn(f32, f32) -> f32) -> Tensor {
        let values = a.values.iter().zip(b.values.iter().cycle()).map(|(a, b)| each(*a, *b)).collect();
        Tensor { name: self.node(operation, &[&a.name, &b.name], &[]), values }
    }

    fn plus(&mut self, a: &Tensor, b: &Tensor) -> Tensor {
        self.combine("Add", a, b, |a, b| a + b)
    }

    fn times(&mut self, a: &Tensor, b: &Tensor) -> Tensor {
        self.combine("Mul", a, b, |a, b| a * b)
    }

    fn apply(&mut self, operation: &str, x: &Tensor, each: fn(f32) -> f32) -> Tensor {
        Tensor { name: self.node(operation, &[&x.name], &[]), values: x.values.iter().copied().map(each).collect() }
    }

    fn relu(&mut self, x: &Tensor) -> Tensor {
        self.apply("Relu", x, |x| x.max(0.0))
    }

    fn linear(&mut self, x: &Tensor, [inputs, outputs]: [usize; 2], gain: f32) -> Tensor {
        let [x, weights] = self.operands(x, &[inputs, outputs], gain / (inputs as f32).sqrt());
        let product = Tensor {
            name: self.node("MatMul", &[&x.name, &weights.name], &[]),
            values: multiply(&x.values, &weights.values, inputs),
        };
        let bias = self.weights(&[outputs], 0.02);
        self.plus(&product, &bias)
    }

    /// 3 × 3, with the channels first.
    fn convolution(&mut self, x: &Tensor, side: usize, filters: usize) -> Tensor {
        let channels = x.values.len() / (side * side);
        let [x, weights] = self.operands(x, &[filters, channels, 3, 3], (2.0 / (9 * channels) as f32).sqrt());
        let (bias, mut patches) = (self.weights(&[filters], 0.02), Vec::with_capacity(9 * x.values.len()));
        for (plane, tap) in x.values.chunks(side * side).flat_map(|plane| (0..9).map(move |tap| (plane, tap))) {
            patches.extend((0..side * side).map(|place| {
                let [y, x] = [place / side + tap / 3, place % side + tap % 3].map(|at| at.wrapping_sub(1));
                if y < side && x < side { plane[y * side + x] } else { 0.0 }
            }));
        }
        let mut values = multiply(&weights.values, &patches, 9 * channels);
        values
            .chunks_mut(side * side)
            .zip(&bias.values)
            .for_each(|(plane, bias)| plane.iter_mut().for_each(|value| *value += bias));
        Tensor { name: self.node("Conv", &[&x.name, &weights.name, &bias.name], &[Ints("pads", &[1; 4])]), values }
    }

    fn pool(&mut self, x: &Tensor, side: usize) -> Tensor {
        let peaks = |rows: &[f32]| {
            Vec::from_iter(
                (0..side)
                    .step_by(2)
                    .map(|x| [0, 1, side, side + 1].map(|at| rows[x + at]).into_iter().fold(f32::MIN, f32::max)),
            )
        };
        let name = self.node("MaxPool", &[&x.name], &[Ints("kernel_shape", &[2, 2]), Ints("strides", &[2, 2])]);
        Tensor { name, values: x.values.chunks(2 * side).flat_map(peaks).collect() }
    }

    /// With time first, and the batch second.
    fn lstm(&mut self, x: &Tensor, steps: usize, width: usize) -> Tensor {
        let inputs = x.values.len() / steps;
        // Large enough that the input still matters after eight layers.
        let of_input = self.weights(&[1, 4 * width, inputs], 3.0 / (inputs as f32).sqrt());
        let (of_state, bias) =
            (self.weights(&[1, 4 * width, width], 0.5 / (width as f32).sqrt()), self.weights(&[1, 8 * width], 0.02));
        let (mut values, mut state, mut cells) = (Vec::new(), vec![0.0; width], vec![0.0; width]);
        let rows = of_input.values.chunks(inputs).zip(bias.values.iter().zip(&bias.values[4 * width..]));
        let driven =
            Vec::from_iter(rows.flat_map(|(row, (a, b))| x.values.chunks(inputs).map(move |x| dot(row, x) + a + b)));
        for step in 0..steps {
            let gates = Vec::from_iter(
                of_state
                    .values
                    .chunks(width)
                    .enumerate()
                    .map(|(gate, row)| driven[gate * steps + step] + dot(row, &state)),
            );
            for unit in 0..width {
                let [input, output, forget] = [0, 1, 2].map(|gate| 1.0 / (1.0 + (-gates[gate * width + unit]).exp()));
                cells[unit] = forget * cells[unit] + input * gates[3 * width + unit].tanh();
                state[unit] = output * cells[unit].tanh();
            }
            values.extend(&state);
        }
        let all =
            self.node("LSTM", &[&x.name, &of_input.name, &of_state.name, &bias.name], &[Int("hidden_size", width)]);
        Tensor { name: self.reshape(&all, &[steps, self.batch, width]), values }
    }

    fn last_step(&mut self, x: &Tensor, axis: usize, width: usize) -> Tensor {
        let last = self.integers(&[], &[x.values.len() / width - 1]);
        Tensor {
            name: self.node("Gather", &[&x.name, &last], &[Int("axis", axis)]),
            values: x.values[x.values.len() - width..].into(),
        }
    }

    fn norm(&mut self, x: &Tensor, width: usize) -> Tensor {
        let [gain, shift] = [1.0, 0.0].map(|value| self.constant(&[width], vec![value; width]).name);
        let normed = x.values.chunks(width).flat_map(|row| {
            let mean = row.iter().sum::<f32>() / width as f32;
            let deviation = (row.iter().map(|value| (value - mean).powi(2)).sum::<f32>() / width as f32 + 1e-5).sqrt();
            row.iter().map(move |value| (value - mean) / deviation)
        });
        Tensor { name: self.node("LayerNormalization", &[&x.name, &gain, &shift], &[]), values: normed.collect() }
    }

    fn gelu(&mut self, x: &Tensor) -> Tensor {
        let [bend, slope, one, half] = [0.044_715, 0.797_884_6, 1.0, 0.5].map(|value| self.constant(&[], vec![value]));
        let cube = [x, x, &bend].into_iter().fold(x.clone(), |product, factor| self.times(&product, factor));
        let inner = self.plus(x, &cube);
        let inner = self.times(&inner, &slope);
        let gate = self.apply("Tanh", &inner, f32::tanh);
        let gate = self.plus(&gate, &one);
        [x, &half].into_iter().fold(gate, |product, factor| self.times(&product, factor))
    }

    /// Causal, with heads of 64.
    fn attention(&mut self, x: &Tensor, width: usize, mask: &str) -> Tensor {
        let (steps, heads) = (x.values.len() / width, width / 64);
        let parts = [0.125, 1.0, 1.0].map(|gain| self.linear(x, [width, width], gain));
        let [queries, keys, values] =
            [(0, [0, 2, 1, 3]), (1, [0, 2, 3, 1]), (2, [0, 2, 1, 3])].map(|(part, order): (usize, _)| {
                let split = self.reshape(&parts[part].name, &[self.batch, steps, heads, 64]);
                self.node("Transpose", &[&split], &[Ints("perm", &order)])
            });
        let scores = self.node("MatMul", &[&queries, &keys], &[]);
        let scores = self.node("Add", &[&scores, mask], &[]);
        let weights = self.node("Softmax", &[&scores], &[]);
        let mixed = self.node("MatMul", &[&weights, &values], &[]);
        let mixed = self.node("Transpose", &[&mixed], &[Ints("perm", &[0, 2, 1, 3])]);

        let mut values = vec![0.0; x.values.len()];
        for (place, out) in values.chunks_mut(64).enumerate() {
            let of = |part: usize, step: usize| &parts[part].values[(step * heads + place % heads) * 64..][..64];
            let weights = Vec::from_iter((0..=place / heads).map(|step| dot(of(0, place / heads), of(1, step)).exp()));
            let total: f32 = weights.iter().sum();
            for (step, weight) in weights.iter().enumerate() {
                out.iter_mut().zip(of(2, step)).for_each(|(sum, value)| *sum += weight / total * value);
            }
        }
        Tensor { name: self.reshape(&mixed, &[self.batch, steps, width]), values }
    }
}

/// `depths` are the convolutions ahead of each pooling.
fn vgg(graph: &mut Graph, depths: [usize; 5], mut side: usize) -> Tensor {
    let mut x = graph.input(&[3, side, side]);
    for (depth, filters) in depths.into_iter().zip([64, 128, 256, 512, 512]) {
        for _ in 0..depth {
            x = graph.convolution(&x, side, filters);
            x = graph.relu(&x);
        }
        (x, side) = (graph.pool(&x, side), side / 2);
    }
    x.name = graph.reshape(&x.name, &[graph.batch, x.values.len()]);
    for _ in 0..2 {
        x = graph.linear(&x, [x.values.len(), 4096], 2_f32.sqrt());
        x = graph.relu(&x);
    }
    graph.linear(&x, [4096, 1000], 1.0)
}

fn lstm(graph: &mut Graph, steps: usize) -> Tensor {
    const WIDTH: usize = 1024;
    let mut x = graph.input(&[steps, 256]);
    x.name = graph.node("Transpose", &[&x.name], &[Ints("perm", &[1, 0, 2])]);
    let x = (0..8).fold(x, |x, _| graph.lstm(&x, steps, WIDTH));
    let last = graph.last_step(&x, 0, WIDTH);
    graph.linear(&last, [WIDTH, CLASSES], 1.0)
}

fn gpt2(graph: &mut Graph, steps: usize) -> Tensor {
    const WIDTH: usize = 768;
    const VOCABULARY: usize = 50_257;
    let ((input, tokens), words) = (graph.tokens(steps, VOCABULARY), graph.weights(&[VOCABULARY, WIDTH], 1.0));
    let values = tokens.iter().flat_map(|token| &words.values[token * WIDTH..][..WIDTH]).copied().collect();
    let (embedded, places) = (
        Tensor { name: graph.node("Gather", &[&words.name, &input], &[]), values },
        graph.weights(&[steps, WIDTH], 0.5),
    );
    let mask = (0..steps * steps).map(|place| if place % steps > place / steps { -1e4 } else { 0.0 }).collect();
    let (mask, mut stream) = (graph.constant(&[steps, steps], mask).name, graph.plus(&embedded, &places));
    for _ in 0..12 {
        let x = graph.norm(&stream, WIDTH);
        let x = graph.attention(&x, WIDTH, &mask);
        let x = graph.linear(&x, [WIDTH, WIDTH], 0.5);
        stream = graph.plus(&stream, &x);
        let x = graph.norm(&stream, WIDTH);
        let x = graph.linear(&x, [WIDTH, 4 * WIDTH], 1.0);
        let x = graph.gelu(&x);
        let x = graph.linear(&x, [4 * WIDTH, WIDTH], 0.5);
        stream = graph.plus(&stream, &x);
    }
    let x = graph.norm(&stream, WIDTH);
    let last = graph.last_step(&x, 1, WIDTH);
    graph.linear(&last, [WIDTH, CLASSES], 1.0)
}

impl Model {
    pub fn build(self, precision: Precision, sizes: Sizes, seed: u64) -> Built {
        let mut graph = Graph::new(precision, sizes.batch, seed);
        let output = match self {
            Self::Vgg11 => vgg(&mut graph, [1, 1, 2, 2, 2], sizes.image),
            Self::Vgg13 => vgg(&mut graph, [2; 5], sizes.image),
            Self::Vgg16 => vgg(&mut graph, [2, 2, 3, 3, 3], sizes.image),
            Self::Vgg19 => vgg(&mut graph, [2, 2, 4, 4, 4], sizes.image),
            Self::Lstm => lstm(&mut graph, sizes.sequence),
            Self::Gpt2Small => gpt2(&mut graph, sizes.sequence),
        };
        graph.finish(output)
    }
}
