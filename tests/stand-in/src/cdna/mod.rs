//! Runs AMD code objects, instruction by instruction, as LLVM's disassembler reads them.
//!
//! It stops at an access outside an allocation, at LDS that two waves use with no barrier between them, and at LDS that
//! was never written. It knows nothing of time, wait counts, hazards, caches or the hardware's own rounding.

mod matrix;
mod memory;
mod program;
mod scalar;
mod vector;
mod wave;

use std::ops::Range;

use self::memory::Lds;
pub use self::program::{Kernel, Program};
use self::wave::{Pause, Wave};

/// The die, the shader engine and the number of each compute unit. There are gaps, as on a real GPU.
pub const UNITS: [[u32; 3]; 3] = [[0, 0, 2], [0, 1, 0], [0, 3, 9]];

type Outcome = Result<(), String>;

/// What the waves of one block share.
struct Block<'b> {
    allocations: &'b [Range<u64>],
    lds: Lds,
    unit: [u32; 3],
    /// Its matrix unit flips a bit.
    is_faulty: bool,
}

pub struct Launch<'l> {
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
    pub arguments: &'l [u8],
    pub allocations: Vec<Range<u64>>,
    /// Its place in [`UNITS`].
    pub faulty_unit: Option<u32>,
}

fn range_of<T>(values: &[T]) -> Range<u64> {
    values.as_ptr_range().start as u64..values.as_ptr_range().end as u64
}

impl Kernel {
    /// The registers that the descriptor asks to have set, in the order of AMD's ABI.
    fn start(&self, wave: &mut Wave, [packet, arguments]: [u64; 2], block: u32) {
        let mut next = 0;
        for (bit, (registers, value)) in
            [(4, 0), (2, packet), (2, 0), (2, arguments), (2, 0), (2, 0)].into_iter().enumerate()
        {
            if self.properties >> bit & 1 == 1 {
                wave.scalars[next..][..2].copy_from_slice(&[value as u32, (value >> 32) as u32]);
                next += registers;
            }
        }
        wave.scalars[self.user_registers] = block;
    }

    /// Returns the number of instructions that it took.
    pub fn run(&self, mut launch: Launch) -> Result<u64, String> {
        let lds_bytes = self.fixed_lds_bytes + launch.shared_bytes;
        if lds_bytes > self.most_lds_bytes {
            return Err(format!("{lds_bytes} bytes of LDS are more than a block can have"));
        }
        let packet = [0, 1 << 16 | launch.threads, 1, launch.blocks * launch.threads, 1, 1, 0, lds_bytes];
        // The runtime gives the arguments a buffer of whole lines.
        let mut arguments = launch.arguments.to_vec();
        arguments.resize(arguments.len().next_multiple_of(64), 0);
        let pointers = [range_of(&packet), range_of(&arguments)];
        launch.allocations.extend(pointers.clone());

        let mut instructions = 0;
        for number in 0..launch.blocks {
            let unit = number % UNITS.len() as u32;
            let (lds, is_faulty) = (Lds::new(lds_bytes), launch.faulty_unit == Some(unit));
            let mut block = Block { allocations: &launch.allocations, lds, unit: UNITS[unit as usize], is_faulty };
            let mut waves = Vec::from_iter((0..launch.threads.div_ceil(64)).map(|index| {
                let mut wave = Wave::new(index, launch.threads, self.vector_registers);
                self.start(&mut wave, [pointers[0].start, pointers[1].start], number);
                wave
            }));
            while !waves.is_empty() {
                for wave in &mut waves {
                    while wave.pause.is_none() {
                        let instruction = &self.code[wave.next];
                        (wave.next, instructions) = (wave.next + 1, instructions + 1);
                        (instruction.run)(wave, instruction, &mut block)
                            .map_err(|fault| format!("{}, at `{}`: {fault}", self.name, instruction.text))?;
                    }
                }
                waves.retain_mut(|wave| wave.pause.take() == Some(Pause::Barrier));
                block.lds.pass_barrier();
            }
        }
        Ok(instructions)
    }
}
