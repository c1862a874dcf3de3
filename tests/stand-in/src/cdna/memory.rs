//! Loads, stores and atomics, in memory and in LDS, each held against what may be touched.

use std::ops::Range;

use super::program::{Instruction, Run};
use super::wave::{Operand, Place, Wave};
use super::{Block, Outcome};

#[derive(Clone, Copy, Default)]
struct Word {
    value: u32,
    is_written: bool,
    /// As masks, the waves that have read it, written it and changed it atomically since barrier number `epoch`.
    users: [u16; 3],
    epoch: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Read,
    Write,
    Atomic,
}

pub struct Lds {
    words: Vec<Word>,
    epoch: u32,
}

impl Lds {
    pub fn new(bytes: u32) -> Self {
        Self { words: vec![Word::default(); bytes as usize / 4], epoch: 0 }
    }

    pub fn pass_barrier(&mut self) {
        self.epoch += 1;
    }

    fn touch(&mut self, address: usize, wave: u32, access: Access) -> Result<&mut u32, String> {
        let word = self.words.get_mut(address / 4).filter(|_| address.is_multiple_of(4));
        let word = word.ok_or_else(|| format!("byte {address} is out of bounds in LDS"))?;
        if word.epoch != self.epoch {
            (word.users, word.epoch) = ([0; 3], self.epoch);
        }
        let clashes = |kind: &usize| access == Access::Write || *kind != access as usize;
        if (0..3).filter(clashes).any(|kind| word.users[kind] & !(1 << wave) != 0) {
            return Err(format!("two waves use byte {address} of LDS with no barrier between them"));
        } else if access != Access::Write && !word.is_written {
            return Err(format!("byte {address} of LDS is read with no barrier after its write, or was never written"));
        }
        word.users[access as usize] |= 1 << wave;
        word.is_written = true;
        Ok(&mut word.value)
    }
}

/// Calls `each` with every word of LDS that the lanes reach from `offset` on, and that word's register of `data`.
fn in_lds(
    (wave, block): (&mut Wave, &mut Block),
    [address, data]: [&Operand; 2],
    (offset, access): (i64, Access),
    each: fn(&mut u32, &mut u32),
) -> Outcome {
    let addresses: [u32; 64] = wave.read(address);
    for lane in wave.active() {
        for register in 0..data.registers {
            let address = addresses[lane].wrapping_add(offset as u32) as usize + 4 * register;
            each(block.lds.touch(address, wave.index, access)?, &mut wave.vectors[data.index() + register][lane]);
        }
    }
    Ok(())
}

fn write_lds(wave: &mut Wave, instruction: &Instruction, block: &mut Block) -> Outcome {
    let [address, sources @ ..] = &instruction.operands[..] else { unreachable!() };
    // The offsets of a pair of writes count elements.
    let scale = if sources.len() == 2 { 4 * sources[0].registers as i64 } else { 1 };
    sources.iter().zip(instruction.offsets).try_for_each(|(data, offset)| {
        in_lds((wave, block), [address, data], (scale * offset, Access::Write), |word, register| *word = *register)
    })
}

fn holder(block: &Block, address: u64, bytes: usize) -> Result<Range<u64>, String> {
    let holds = |range: &&Range<u64>| range.contains(&address) && range.end - address >= bytes as u64;
    let found = block.allocations.iter().find(holds).cloned();
    found.ok_or_else(|| format!("{bytes} bytes at {address:#x} are out of bounds"))
}

/// Calls `each` with every active lane and its address, once that is known to be in bounds.
fn in_memory(
    (wave, instruction, block): (&mut Wave, &Instruction, &Block),
    address: &Operand,
    bytes: usize,
    mut each: impl FnMut(&mut Wave, usize, *mut u8),
) -> Outcome {
    let addresses: [u64; 64] = match instruction.operands.last() {
        Some(base @ Operand { place: Place::Scalar(_), .. }) => {
            wave.read::<u32>(address).map(|offset| wave.scalar::<u64>(base).wrapping_add(offset.into()))
        }
        _ => wave.read(address),
    };
    let mut known = 0..0;
    for lane in wave.active() {
        let address = addresses[lane].wrapping_add_signed(instruction.offsets[0]);
        if !known.contains(&address) || known.end - address < bytes as u64 {
            known = holder(block, address, bytes)?;
        }
        each(wave, lane, address as *mut u8);
    }
    Ok(())
}

fn load<T: Copy + Into<i64>>(wave: &mut Wave, instruction: &Instruction, block: &mut Block) -> Outcome {
    let [to, address, ..] = &instruction.operands[..] else { unreachable!() };
    in_memory((wave, instruction, block), address, to.registers * size_of::<T>(), |wave, lane, at| {
        for (index, register) in wave.vectors[to.index()..][..to.registers].iter_mut().enumerate() {
            register[lane] = unsafe { at.cast::<T>().add(index).read_unaligned() }.into() as u32;
        }
    })
}

fn store<const BYTES: usize>(wave: &mut Wave, instruction: &Instruction, block: &mut Block) -> Outcome {
    let [address, from, ..] = &instruction.operands[..] else { unreachable!() };
    in_memory((wave, instruction, block), address, from.registers * BYTES, |wave, lane, at| {
        for (index, register) in wave.vectors[from.index()..][..from.registers].iter().enumerate() {
            unsafe { at.add(4 * index).copy_from_nonoverlapping(register[lane].to_le_bytes().as_ptr(), BYTES) };
        }
    })
}

/// With three operands, the first takes the old value.
fn atomic(all: (&mut Wave, &Instruction, &Block), combine: fn(u64, u64) -> u64) -> Outcome {
    let (wave, instruction, block) = all;
    let [returned @ .., address, data] = &instruction.operands[..] else { unreachable!() };
    let (bytes, mut olds) = (4 * data.registers, [0_u64; 64]);
    let values = if bytes == 8 { wave.read(data) } else { wave.read::<u32>(data).map(u64::from) };
    in_memory((wave, instruction, block), address, bytes, |_, lane, at| unsafe {
        at.copy_to((&raw mut olds[lane]).cast(), bytes);
        at.copy_from(combine(olds[lane], values[lane]).to_le_bytes().as_ptr(), bytes);
    })?;
    returned.iter().for_each(|returned| wave.write(returned, &olds));
    Ok(())
}

fn load_scalars(wave: &mut Wave, instruction: &Instruction, block: &mut Block) -> Outcome {
    let [to, base, offset] = &instruction.operands[..] else { unreachable!() };
    let address = wave.scalar::<u64>(base) + u64::from(wave.scalar::<u32>(offset)) + instruction.offsets[0] as u64;
    holder(block, address, 4 * to.registers)?;
    for (index, register) in wave.scalars[to.index()..][..to.registers].iter_mut().enumerate() {
        *register = unsafe { (address as *const u32).add(index).read_unaligned() };
    }
    Ok(())
}

pub fn find(name: &str) -> Option<Run> {
    let run: Run = match name.strip_prefix("global_").or(name.strip_prefix("flat_")).unwrap_or(name) {
        "load_ubyte" => load::<u8>,
        "load_sbyte" => load::<i8>,
        "load_ushort" => load::<u16>,
        "load_dword" | "load_dwordx2" | "load_dwordx4" => load::<u32>,
        "store_byte" => store::<1>,
        "store_short" => store::<2>,
        "store_dword" | "store_dwordx2" | "store_dwordx4" => store::<4>,
        "atomic_add" | "atomic_add_x2" => |wave, it, block| atomic((wave, it, block), u64::wrapping_add),
        "atomic_umax_x2" => |wave, it, block| atomic((wave, it, block), u64::max),
        "atomic_add_f64" => {
            |wave, it, block| atomic((wave, it, block), |a, b| (f64::from_bits(a) + f64::from_bits(b)).to_bits())
        }
        "s_load_dword" | "s_load_dwordx2" | "s_load_dwordx4" | "s_load_dwordx8" | "s_load_dwordx16" => load_scalars,
        "ds_write_b32" | "ds_write_b64" | "ds_write_b128" | "ds_write2_b32" | "ds_write2_b64" => write_lds,
        "ds_read_b64" | "ds_read_b128" => |wave, it, block| {
            let operands = [&it.operands[1], &it.operands[0]];
            in_lds((wave, block), operands, (it.offsets[0], Access::Read), |word, register| *register = *word)
        },
        "ds_xor_b32" => |wave, it, block| {
            let operands = [&it.operands[0], &it.operands[1]];
            in_lds((wave, block), operands, (it.offsets[0], Access::Atomic), |word, register| *word ^= *register)
        },
        "ds_bpermute_b32" => |wave, it, _| {
            let [addresses, values]: [[u32; 64]; 2] = [1, 2].map(|number| wave.read(&it.operands[number]));
            let sources = addresses.map(|address| (address as usize + it.offsets[0] as usize) / 4 % 64);
            let exec = wave.exec();
            wave.write(&it.operands[0], &sources.map(|lane| if exec >> lane & 1 == 1 { values[lane] } else { 0 }));
            Ok(())
        },
        _ => return None,
    };
    Some(run)
}
