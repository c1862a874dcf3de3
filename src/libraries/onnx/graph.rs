//! Writes an ONNX graph, in protobuf with the field numbers of onnx.proto.

use clap::ValueEnum;
use half::f16;
use serde::{Deserialize, Serialize};

use crate::gpu::abi::random;

const OPSET: u64 = 17;
const IR_VERSION: u64 = 8;
/// ONNX's numbers for the types of element.
pub const FLOAT: u64 = 1;
const INT8: u64 = 3;
pub const INT64: u64 = 7;
pub const HALF: u64 = 10;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    Fp32,
    Fp16,
    /// The inputs and weights of convolutions and linear layers; the rest is FP32
    Int8,
}

#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
    }

    fn number(mut self, field: u64, value: u64) -> Self {
        self.varint(field << 3);
        self.varint(value);
        self
    }

    fn bytes(mut self, field: u64, bytes: impl AsRef<[u8]>) -> Self {
        self.varint(field << 3 | 2);
        self.varint(bytes.as_ref().len() as u64);
        self.0.extend_from_slice(bytes.as_ref());
        self
    }
}

pub enum Attribute<'a> {
    Int(&'a str, usize),
    Ints(&'a str, &'a [usize]),
}

/// A value in the graph, with what it holds for one sample. Every sample of the batch is the same.
#[derive(Clone)]
pub struct Tensor {
    pub name: String,
    pub values: Vec<f32>,
}

pub struct Built {
    pub model: Vec<u8>,
    /// The input's type, shape and bytes.
    pub input: (u64, Vec<usize>, Vec<u8>),
    /// Of each sample, as FP32.
    pub expected: Vec<f32>,
}

pub struct Graph {
    pub batch: usize,
    precision: Precision,
    seed: u64,
    count: u64,
    message: Message,
    input: (u64, Vec<usize>, Vec<u8>),
}

fn largest(values: &[f32]) -> f32 {
    values.iter().fold(f32::MIN_POSITIVE, |largest, value| value.abs().max(largest))
}

impl Graph {
    pub fn new(precision: Precision, batch: usize, seed: u64) -> Self {
        Self { batch, precision, seed, count: 0, message: Message::default(), input: Default::default() }
    }

    fn add(&mut self, field: u64, message: Message) {
        self.message = std::mem::take(&mut self.message).bytes(field, message.0);
    }

    fn fresh_name(&mut self) -> String {
        self.count += 1;
        format!("t{}", self.count)
    }

    fn declare(&mut self, field: u64, name: &str, element: u64, shape: &[usize]) {
        let dimension = |shape: Message, &size: &usize| shape.bytes(1, Message::default().number(1, size as u64).0);
        let tensor = Message::default().number(1, element).bytes(2, shape.iter().fold(Message::default(), dimension).0);
        self.add(field, Message::default().bytes(1, name).bytes(2, Message::default().bytes(1, tensor.0).0));
    }

    fn initializer(&mut self, element: u64, shape: &[usize], bytes: &[u8]) -> String {
        let (name, shape) =
            (self.fresh_name(), shape.iter().fold(Message::default(), |all, &size| all.number(1, size as u64)));
        self.add(5, shape.number(2, element).bytes(8, &name).bytes(9, bytes));
        name
    }

    /// Rounds the values to the graph's type. Returns that type, and their bytes.
    fn stored(&self, values: &mut [f32]) -> (u64, Vec<u8>) {
        if self.precision != Precision::Fp16 {
            return (FLOAT, bytemuck::cast_slice(values).into());
        }
        let halves = Vec::from_iter(values.iter_mut().map(|value| {
            let half = f16::from_f32(*value);
            *value = half.into();
            half.to_bits()
        }));
        (HALF, bytemuck::cast_slice(&halves).into())
    }

    /// Uniform, with this standard deviation.
    pub fn random(&mut self, count: usize, deviation: f32) -> Vec<f32> {
        self.seed = random(self.seed, 1);
        let scale = deviation * 3_f32.sqrt() / 2_f32.powi(31);
        (0..count as u64).map(|index| scale * random(self.seed, index) as i32 as f32).collect()
    }

    pub fn constant(&mut self, shape: &[usize], mut values: Vec<f32>) -> Tensor {
        let (element, bytes) = self.stored(&mut values);
        Tensor { name: self.initializer(element, shape, &bytes), values }
    }

    pub fn weights(&mut self, shape: &[usize], deviation: f32) -> Tensor {
        let values = self.random(shape.iter().product(), deviation);
        self.constant(shape, values)
    }

    pub fn integers(&mut self, shape: &[usize], values: &[usize]) -> String {
        self.initializer(INT64, shape, bytemuck::cast_slice(values))
    }

    fn dequantized(&mut self, name: &str, scale: f32, quantize: bool) -> String {
        let [scale, zero] = [self.initializer(FLOAT, &[], &scale.to_le_bytes()), self.initializer(INT8, &[], &[0])];
        let name = if quantize { self.node("QuantizeLinear", &[name, &scale, &zero], &[]) } else { name.into() };
        self.node("DequantizeLinear", &[&name, &scale, &zero], &[])
    }

    /// The input and the weights of a product, as INT8 where the graph is.
    pub fn operands(&mut self, input: &Tensor, shape: &[usize], deviation: f32) -> [Tensor; 2] {
        if self.precision != Precision::Int8 {
            return [input.clone(), self.weights(shape, deviation)];
        }
        let weights = self.random(shape.iter().product(), deviation);
        // Weights keep seven bits, since AVX2's sums of two products would saturate with eight.
        let scales = [largest(&input.values) / 127.0, largest(&weights) / 63.0];
        let steps = |values: &[f32], scale: f32| {
            Vec::from_iter(values.iter().map(|value| (value / scale).round_ties_even() as i8))
        };
        let steps = [steps(&input.values, scales[0]), steps(&weights, scales[1])];
        let names = [input.name.clone(), self.initializer(INT8, shape, bytemuck::cast_slice(&steps[1]))];
        [0, 1].map(|which| Tensor {
            name: self.dequantized(&names[which], scales[which], which == 0),
            values: steps[which].iter().map(|&step| f32::from(step) * scales[which]).collect(),
        })
    }

    fn set_input(&mut self, element: u64, shape: &[usize], sample: &[u8]) -> String {
        let shape = [&[self.batch], shape].concat();
        self.declare(11, "input", element, &shape);
        self.input = (element, shape, sample.repeat(self.batch));
        "input".into()
    }

    /// `shape` is that of one sample.
    pub fn input(&mut self, shape: &[usize]) -> Tensor {
        let mut values = self.random(shape.iter().product(), 1.0);
        let (element, bytes) = self.stored(&mut values);
        Tensor { name: self.set_input(element, shape, &bytes), values }
    }

    pub fn tokens(&mut self, count: usize, vocabulary: usize) -> (String, Vec<usize>) {
        let tokens = Vec::from_iter((0..count as u64).map(|index| random(!self.seed, index) as usize % vocabulary));
        (self.set_input(INT64, &[count], bytemuck::cast_slice(&tokens)), tokens)
    }

    fn node_into(&mut self, output: &str, operation: &str, inputs: &[&str], attributes: &[Attribute]) {
        let node = inputs.iter().fold(Message::default(), |node, input| node.bytes(1, input));
        let node =
            attributes.iter().fold(node.bytes(2, output).bytes(3, output).bytes(4, operation), |node, attribute| {
                node.bytes(
                    5,
                    match *attribute {
                        Attribute::Int(name, value) => {
                            Message::default().bytes(1, name).number(3, value as u64).number(20, 2).0
                        }
                        Attribute::Ints(name, values) => {
                            values
                                .iter()
                                .fold(Message::default().bytes(1, name), |all, &value| all.number(8, value as u64))
                                .number(20, 7)
                                .0
                        }
                    },
                )
            });
        self.add(1, node);
    }

    /// Returns the name of its output.
    pub fn node(&mut self, operation: &str, inputs: &[&str], attributes: &[Attribute]) -> String {
        let output = self.fresh_name();
        self.node_into(&output, operation, inputs, attributes);
        output
    }

    pub fn reshape(&mut self, name: &str, shape: &[usize]) -> String {
        let shape = self.integers(&[shape.len()], shape);
        self.node("Reshape", &[name, &shape], &[])
    }

    pub fn finish(mut self, output: Tensor) -> Built {
        self.node_into("output", "Cast", &[&output.name], &[Attribute::Int("to", FLOAT as usize)]);
        self.declare(12, "output", FLOAT, &[self.batch, output.values.len()]);
        let model = Message::default().number(1, IR_VERSION).bytes(8, Message::default().number(2, OPSET).0);
        Built {
            model: model.bytes(7, self.message.bytes(2, "qualify").0).0,
            input: self.input,
            expected: output.values,
        }
    }
}
