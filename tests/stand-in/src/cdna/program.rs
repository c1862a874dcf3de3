//! Turns a code object into kernels whose instructions are ready to run.

use std::collections::BTreeMap;
use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::Arc;

use elf::ElfBytes;
use elf::endian::LittleEndian;

use super::wave::{Operand, Wave};
use super::{Block, Outcome, matrix, memory, scalar, vector};
use crate::cuda::NODE;

pub type Run = fn(&mut Wave, &Instruction, &mut Block) -> Outcome;

/// They choose a cache policy.
const HINTS: [&str; 5] = ["glc", "slc", "nt", "sc0", "sc1"];

pub struct Instruction {
    pub text: String,
    pub(super) run: Run,
    pub operands: Vec<Operand>,
    /// In bytes or elements, for memory.
    pub offsets: [i64; 2],
    /// A branch's target, a truth table, or the halves that `op_sel` picks.
    pub detail: usize,
    pub clamps: bool,
    pub matrix: Option<Arc<matrix::Shape>>,
}

pub struct Kernel {
    pub name: String,
    pub argument_bytes: usize,
    pub(super) code: Vec<Instruction>,
    pub(super) fixed_lds_bytes: u32,
    pub(super) most_lds_bytes: u32,
    pub(super) vector_registers: usize,
    pub(super) user_registers: usize,
    pub(super) properties: u32,
}

pub struct Program {
    /// Like `gfx942`.
    pub architecture: &'static str,
    bytes: Vec<u8>,
}

fn number(text: &str) -> Result<i64, String> {
    let parsed = text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| i64::from_str_radix(digits, 16));
    parsed.map_err(|_| format!("{text} is no number"))
}

/// `target` gives the index of the instruction that lies so many words after this one.
fn parse(text: &str, shapes: &mut matrix::Shapes, target: impl Fn(i16) -> usize) -> Result<Instruction, String> {
    let words = text.replace("hwreg(HW_REG_HW_ID", "4").replace("hwreg(HW_REG_XCC_ID", "20").replace(')', "");
    let mut words = words.split_whitespace().map(|word| word.trim_end_matches(','));
    let name = words.next().unwrap_or_default();
    let name = ["_e32", "_e64", "_sdwa"].iter().find_map(|ending| name.strip_suffix(ending)).unwrap_or(name);
    let run = [scalar::find, vector::find, memory::find, matrix::find].iter().find_map(|find| find(name));
    let (run, operands) = (run.ok_or("the instruction is unknown")?, Vec::new());
    let mut made =
        Instruction { text: text.into(), run, operands, offsets: [0; 2], detail: 0, clamps: false, matrix: None };
    let mut format = 0;
    for word in words.filter(|word| name != "s_waitcnt" && !HINTS.contains(word)) {
        match word.split_once(':').filter(|(key, _)| !key.contains('[')) {
            None if word == "clamp" && name == "v_add_u32" => made.clamps = true,
            None if name.contains("branch") => made.detail = target(number(word)? as i16),
            None => made.operands.push(Operand::parse(word).ok_or(format!("the operand {word} is unknown"))?),
            Some(("offset" | "offset0", value)) => made.offsets[0] = number(value)?,
            Some(("offset1", value)) => made.offsets[1] = number(value)?,
            Some(("bitop3", table)) => made.detail = number(table)? as usize,
            Some(("op_sel", "[0,1]")) if name == "v_pk_mov_b32" => made.detail = 1,
            Some(("cbsz" | "blgp", "1")) if name.ends_with("f8f6f4") => format += 1,
            Some(("dst_unused", "UNUSED_PAD")) => {}
            Some(("dst_sel", part)) => made.operands[0].select(part),
            Some(("src0_sel", part)) => made.operands[1].select(part),
            Some(("src1_sel", part)) => made.operands[2].select(part),
            Some(_) => return Err(format!("the modifier {word} is unknown")),
        }
    }
    made.matrix = name.starts_with("v_mfma").then(|| shapes.get(name, format)).transpose()?;
    Ok(made)
}

impl Program {
    /// # Safety
    /// `start` points at a whole ELF file whose section headers come last.
    pub unsafe fn at(start: *const u8) -> Self {
        let header = unsafe { &*start.cast::<[u8; 64]>() };
        let field =
            |at: usize, bytes: usize| header[at..][..bytes].iter().rfold(0, |sum, &byte| sum << 8 | byte as usize);
        let bytes = unsafe { std::slice::from_raw_parts(start, field(40, 8) + 64 * field(60, 2)) }.to_vec();
        let machines = [(0x3f, "gfx90a"), (0x4c, "gfx942"), (0x4f, "gfx950")];
        Self { architecture: machines.iter().find(|machine| machine.0 == header[48]).expect("an Instinct").1, bytes }
    }

    /// The sixteen words of its descriptor.
    fn descriptor(&self, kernel: &str) -> Option<[u32; 16]> {
        let file = ElfBytes::<LittleEndian>::minimal_parse(&self.bytes).ok()?;
        let ((symbols, names), wanted) = (file.dynamic_symbol_table().ok()??, format!("{kernel}.kd"));
        let symbol =
            symbols.iter().find(|symbol| names.get(symbol.st_name as usize).is_ok_and(|name| name == wanted))?;
        let section = file.section_headers()?.get(symbol.st_shndx.into()).ok()?;
        Some(bytemuck::pod_read_unaligned(
            &self.bytes[(symbol.st_value - section.sh_addr + section.sh_offset) as usize..][..64],
        ))
    }

    fn disassemble(&self, kernel: &str) -> String {
        let mut command = Command::new(&NODE.disassembler);
        command.args([&format!("--disassemble-symbols={kernel}"), "-"]).env_clear();
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("a disassembler");
        child.stdin.take().unwrap().write_all(&self.bytes).unwrap();
        String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap()
    }

    pub fn kernel(&self, name: &str) -> Result<Kernel, String> {
        let descriptor = self.descriptor(name).ok_or(format!("there is no kernel {name}"))?;
        let [fixed_lds_bytes, scratch_bytes, argument_bytes, .., resources, more_resources, properties, _] = descriptor;
        if scratch_bytes > 0 {
            return Err(format!("{name} uses scratch memory"));
        }
        let listing = self.disassemble(name);
        let lines = listing.lines().filter_map(|line| {
            let (text, place) = line.split_once("// ")?;
            Some((i64::from_str_radix(place.split(':').next()?, 16).ok()?, text.trim()))
        });
        let (lines, mut shapes) = (Vec::from_iter(lines), matrix::Shapes::new(self.architecture));
        let indices = BTreeMap::from_iter(lines.iter().map(|line| line.0).zip(0..));
        let instruction = |&(address, text): &(i64, &str)| {
            parse(text, &mut shapes, |words| indices[&(address + 4 + 4 * i64::from(words))])
                .map_err(|problem| format!("{name}, at `{text}`: {problem}"))
        };
        Ok(Kernel {
            name: name.into(),
            argument_bytes: argument_bytes as usize,
            code: lines.iter().map(instruction).collect::<Result<_, _>>()?,
            fixed_lds_bytes,
            most_lds_bytes: if self.architecture == "gfx950" { 160 << 10 } else { 64 << 10 },
            vector_registers: 8 * (resources as usize % 64 + 1),
            user_registers: more_resources as usize >> 1 & 31,
            properties,
        })
    }
}
