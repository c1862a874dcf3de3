//! A wave's registers, and the operands that name them.

use std::array::from_fn;

pub const VCC: usize = 106;
const EXEC: usize = 126;
/// What a register holds before it is written.
const RUBBISH: u32 = 0x7fc5_a5a5;

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Vector(usize),
    Scalar(usize),
    /// Its bits as an operand of 32 and of 64.
    Constant(u32, u64),
    Off,
}

#[derive(Clone, Copy)]
pub struct Operand {
    pub place: Place,
    pub registers: usize,
    is_absolute: bool,
    is_negated: bool,
    /// The shift and the mask of the byte or the half that is meant.
    part: Option<(u32, u32)>,
}

impl Operand {
    pub fn parse(word: &str) -> Option<Self> {
        let plain = |place, registers| Self { place, registers, is_absolute: false, is_negated: false, part: None };
        let constant = |narrow, wide| Some(plain(Place::Constant(narrow, wide), 0));
        if let Some(digits) = word.strip_prefix("0x") {
            return u32::from_str_radix(digits, 16).ok().and_then(|literal| constant(literal, literal.into()));
        } else if let Ok(integer) = word.parse::<i64>() {
            return constant(integer as u32, integer as u64);
        } else if let Ok(real) = word.parse::<f64>() {
            return constant((real as f32).to_bits(), real.to_bits());
        }
        let name = word.trim_matches(['-', '|']);
        let bare = match name {
            "off" => plain(Place::Off, 0),
            "vcc" => plain(Place::Scalar(VCC), 2),
            "exec" => plain(Place::Scalar(EXEC), 2),
            _ => {
                let range = name[1..].trim_matches(['[', ']']);
                let (first, last) = range.split_once(':').unwrap_or((range, range));
                let (first, last): (usize, usize) = (first.parse().ok()?, last.parse().ok()?);
                let kinds = [('v', Place::Vector(first)), ('s', Place::Scalar(first))];
                plain(kinds.into_iter().find(|kind| name.starts_with(kind.0))?.1, last + 1 - first)
            }
        };
        Some(Self { is_absolute: word.contains('|'), is_negated: word.starts_with('-'), ..bare })
    }

    /// `part` is like `BYTE_3`, `WORD_1` or `DWORD`.
    pub fn select(&mut self, part: &str) {
        self.part = part.split_once('_').map(|(size, index)| {
            let bits = if size == "BYTE" { 8 } else { 16 };
            (bits * index.parse::<u32>().unwrap(), (1 << bits) - 1)
        });
    }

    /// Of a register, or of the first of a run.
    pub fn index(&self) -> usize {
        let (Place::Vector(index) | Place::Scalar(index)) = self.place else { panic!("a register was expected") };
        index
    }
}

/// What one lane of an operand can be taken as.
pub trait Lane: Copy {
    const IS_WIDE: bool = size_of::<Self>() == 8;
    fn of(bits: u64) -> Self;
    fn bits(self) -> u64;
}

macro_rules! lanes {
    ($($type:ty: $of:expr, $bits:expr;)*) => {$(
        impl Lane for $type {
            fn of(bits: u64) -> Self {
                $of(bits)
            }

            fn bits(self) -> u64 {
                $bits(self)
            }
        }
    )*};
}

lanes! {
    u16: |bits| bits as u16, u64::from;
    u32: |bits| bits as u32, u64::from;
    i32: |bits| bits as i32, |value| u64::from(value as u32);
    u64: std::convert::identity, std::convert::identity;
    f32: |bits| f32::from_bits(bits as u32), |value: f32| u64::from(value.to_bits());
    f64: f64::from_bits, f64::to_bits;
}

#[derive(PartialEq)]
pub enum Pause {
    Barrier,
    End,
}

pub struct Wave {
    /// Within its block.
    pub index: u32,
    pub vectors: Vec<[u32; 64]>,
    pub scalars: [u32; 128],
    pub condition: bool,
    pub next: usize,
    pub pause: Option<Pause>,
}

impl Wave {
    pub fn new(index: u32, threads: u32, registers: usize) -> Self {
        let (vectors, scalars) = (vec![[RUBBISH; 64]; registers], [RUBBISH; 128]);
        let mut wave = Self { index, vectors, scalars, condition: false, next: 0, pause: None };
        wave.vectors[0] = from_fn(|lane| 64 * index + lane as u32);
        wave.set_exec(u64::MAX >> 64_u32.saturating_sub(threads - 64 * index));
        wave
    }

    pub fn pair(&self, index: usize) -> u64 {
        u64::from(self.scalars[index]) | u64::from(self.scalars[index + 1]) << 32
    }

    pub fn exec(&self) -> u64 {
        self.pair(EXEC)
    }

    pub fn set_exec(&mut self, mask: u64) {
        (self.scalars[EXEC], self.scalars[EXEC + 1]) = (mask as u32, (mask >> 32) as u32);
    }

    pub fn active(&self) -> impl Iterator<Item = usize> + use<> {
        let exec = self.exec();
        (0..64).filter(move |lane| exec >> lane & 1 == 1)
    }

    pub fn scalar<T: Lane>(&self, operand: &Operand) -> T {
        T::of(match operand.place {
            Place::Scalar(index) if T::IS_WIDE => self.pair(index),
            Place::Scalar(index) => self.scalars[index].into(),
            Place::Constant(_, wide) if T::IS_WIDE => wide,
            Place::Constant(narrow, _) => narrow.into(),
            Place::Vector(_) | Place::Off => panic!("a scalar was expected"),
        })
    }

    pub fn set_scalar<T: Lane>(&mut self, operand: &Operand, value: T) {
        let words = [value.bits() as u32, (value.bits() >> 32) as u32];
        self.scalars[operand.index()..][..operand.registers].copy_from_slice(&words[..operand.registers]);
    }

    #[inline(never)]
    pub fn read<T: Lane>(&self, operand: &Operand) -> [T; 64] {
        let mut lanes = match operand.place {
            Place::Vector(index) if T::IS_WIDE => {
                let (low, high) = (&self.vectors[index], &self.vectors[index + 1]);
                from_fn(|lane| T::of(u64::from(low[lane]) | u64::from(high[lane]) << 32))
            }
            Place::Vector(index) => {
                let (shift, mask) = operand.part.unwrap_or((0, u32::MAX));
                self.vectors[index].map(|word| T::of((word >> shift & mask).into()))
            }
            _ => {
                [operand.part.map_or_else(
                    || self.scalar(operand),
                    |(shift, mask)| T::of((self.scalar::<u32>(operand) >> shift & mask).into()),
                ); 64]
            }
        };
        if operand.is_absolute || operand.is_negated {
            let [cleared, flipped] =
                [operand.is_absolute, operand.is_negated].map(|is| u64::from(is) << (8 * size_of::<T>() - 1));
            lanes = lanes.map(|value| T::of(value.bits() & !cleared ^ flipped));
        }
        lanes
    }

    /// In the lanes that are active.
    #[inline(never)]
    pub fn write<T: Lane>(&mut self, operand: &Operand, values: &[T; 64]) {
        let (exec, (shift, mask)) = (self.exec(), operand.part.unwrap_or((0, u32::MAX)));
        for half in 0..operand.registers {
            let words = values.map(|value| ((value.bits() >> (32 * half)) as u32 & mask) << shift);
            let register = &mut self.vectors[operand.index() + half];
            *register = match exec {
                u64::MAX => words,
                _ => from_fn(|lane| if exec >> lane & 1 == 1 { words[lane] } else { register[lane] }),
            };
        }
    }

    /// An inactive lane gives 0.
    pub fn write_mask(&mut self, operand: &Operand, bits: [bool; 64]) {
        self.set_scalar(operand, bits.iter().rfold(0, |mask, &bit| mask << 1 | u64::from(bit)) & self.exec());
    }
}
