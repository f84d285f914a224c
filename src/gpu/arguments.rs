//! Turns the host's plans into the arguments of kernels.
//!
//! Kernels count in `u32`, so a negative number is passed as its two's complement. Sums that wrap around
//! with it come out right, as long as the final result is in range.
//!
//! Each number is either *given*, as an argument, or *fixed*, which compiles it into the kernel. A fixed
//! number costs nothing to use, but each new value of it costs a compilation of 20 to 300 ms.

use binsparse_kernels::{
    CUBE_UNITS,
    float::Format,
    index::{KernelDigit, KernelDigitLaunch, KernelInstructionLaunch, KernelProgramLaunch, Read},
    number::{Divisor, DivisorLaunch, Number, NumberLaunch},
    output::OutputArgs,
    scatter::{KeyRangesLaunch, LookupLaunch, StoredBlocksLaunch},
    source::{KeysLaunch, Motion, SourceLaunch},
    tile::{KernelTileAxisLaunch, TileShape, TilesLaunch},
};
use cubecl::{prelude::*, server::Handle};

use super::input::{BlockKeys, Input};
use crate::{
    DType,
    format::{bits, number::Minifloat},
    gpu::choice::{KEY, TileAxis, TileDigit, TileSource, size},
    layout::{Edge, Program, count},
};

/// WebGPU promises this many cubes along each dimension of a launch.
const MOST_CUBES_IN_A_ROW: u64 = 65_535;
/// From 8 MiB of output on, a launch takes long enough for a kernel of its own to pay.
const LARGE_LAUNCH_BITS: u128 = 8 * (8 << 20);
/// A number up to this is taken for the extent of a block, of which programs use few different
/// ones. A larger one is taken for the size of a tensor.
const LARGEST_BLOCK: u64 = 256;
/// A shorter run is too little work to hide the wait for its load, so two are loaded at once.
const LONG_RUN: u64 = 4;

/// The whole of a buffer, as elements of `words` words.
pub(super) fn buffer(handle: &Handle, words: u32) -> BufferArg {
    // A kernel counts in `u32`. A buffer with more words is bound near those that a launch reaches.
    let len = (handle.size_in_used() / 4).min(u32::MAX.into()) as usize;
    // SAFETY: the length is within the handle's own.
    unsafe { BufferArg::from_raw_parts(handle.clone(), len / words as usize * words as usize) }
}

pub(super) fn output(handle: &Handle, width: u32) -> OutputArgs {
    if width == 4 {
        OutputArgs::Vectors(buffer(handle, 4))
    } else {
        OutputArgs::Words(buffer(handle, 1))
    }
}

pub(super) fn cube() -> CubeDim {
    CubeDim::new_1d(CUBE_UNITS)
}

/// At least `cubes` cubes, in as many rows as that takes. Kernels skip the spare ones.
pub(super) fn cubes(cubes: u64) -> CubeCount {
    let rows = cubes.div_ceil(MOST_CUBES_IN_A_ROW).max(1);
    CubeCount::Static(cubes.div_ceil(rows).max(1) as u32, rows as u32, 1)
}

pub(super) fn units(units: u64) -> CubeCount {
    cubes(units.div_ceil(CUBE_UNITS.into()))
}

pub(super) fn format(dtype: DType) -> Format {
    let bits = dtype.bits() as u32;
    let (exponent, largest, has_infinity) = match (Minifloat::of(dtype), dtype) {
        (Some(format), _) => (format.exponent, format.largest, format.has_infinity),
        (None, DType::F32) => (8, f32::MAX.to_bits(), true),
        (None, DType::F8E8M0) => (8, 254, false),
        (None, _) => (0, 0, false),
    };
    Format { bits, exponent, signed: dtype.is_signed_integer(), largest, has_infinity }
}

/// Four words of nothing but the element `fill`. The widest element has four.
pub(super) fn fill_words(fill: u128, dtype: DType) -> SequenceArg<Number> {
    let pattern = bits::repeat(fill, dtype.bits());
    (0..4).map(|word| GIVEN.number((pattern >> (32 * word)) as i64)).collect()
}

/// Whether numbers are compiled into the kernel. 0, 1 and -1 always are, since they let the compiler
/// drop a multiplication or a whole sum.
#[derive(Clone, Copy)]
pub(super) struct Fixed(bool);

/// For sizes, which differ from tensor to tensor.
pub(super) const GIVEN: Fixed = Fixed(false);

impl Fixed {
    /// For the numbers inside a tile or a block, which large launches have compiled in. They take few
    /// different values. As arguments they would each cost a register, and with fewer free registers
    /// a GPU keeps fewer cubes going while others wait for memory.
    pub fn within_tiles(launch_bits: u128) -> Self {
        Self(launch_bits >= LARGE_LAUNCH_BITS)
    }

    pub fn number(self, value: impl TryInto<i64>) -> NumberLaunch {
        let value = value.try_into().unwrap_or(0) as u32;
        Number::argument(value, self.0 || (-1..=1).contains(&(value as i32)))
    }

    pub fn divisor(self, value: u64) -> DivisorLaunch {
        Divisor::argument(value as u32, self.0 || value == 1)
    }

    /// For a number that is either the extent of a block or a size.
    pub fn if_small(self, value: u64) -> Self {
        Self(self.0 && value <= LARGEST_BLOCK)
    }

    /// Of the two sums, the first is a stored position and the second is local to a tile.
    pub fn digits(self, digits: &[TileDigit]) -> SequenceArg<KernelDigit> {
        let digit = |&TileDigit { extent, adds: [stored, local] }: &TileDigit| {
            KernelDigitLaunch::new(
                self.divisor(extent),
                self.if_small(stored.unsigned_abs()).number(stored),
                self.number(local),
            )
        };
        digits.iter().map(digit).collect()
    }

    pub fn program(self, program: &Program) -> KernelProgramLaunch {
        let instructions = program.instructions.iter().map(|instruction| {
            let read = match (instruction.radix, instruction.edge) {
                _ if instruction.list.is_some() => Read::Listed,
                (None, _) => Read::Rest,
                (_, None) => Read::Digit,
                (_, Some(Edge::Last)) => Read::RisingDigit,
                (_, Some(Edge::First)) => Read::FallingDigit,
            };
            let radix = instruction.radix.unwrap_or(1);
            let (radix, stride) =
                (self.if_small(radix).divisor(radix), GIVEN.number(instruction.stride));
            KernelInstructionLaunch::new(
                radix,
                stride,
                instruction.source,
                instruction.target,
                read,
            )
        });
        KernelProgramLaunch::new(
            program.initial.iter().map(|&start| GIVEN.number(start)).collect(),
            instructions.collect(),
        )
    }

    pub fn source(self, input: &Input, layout: &Program) -> SourceLaunch {
        let (step, stride) = match layout.step {
            Some((_, 0)) => (Motion::Constant, 0),
            None | Some((KEY, _)) => (Motion::Single, 0),
            Some((_, 1)) => (Motion::Forward, 1),
            Some((_, -1)) => (Motion::Backward, -1),
            Some((_, stride)) => (Motion::Strided, stride),
        };
        let keys = input.keys.as_ref().map(|keys| {
            KeysLaunch::new(buffer(&keys.handle, 1), keys.count, GIVEN.number(keys.block_size))
        });
        SourceLaunch::new(
            buffer(&input.data, 1),
            keys.into(),
            self.program(layout),
            GIVEN.number(stride),
            step,
            input.bits,
        )
    }

    pub fn ranges(self, source: &TileSource) -> KeyRangesLaunch {
        let (tiles, first_key) = (GIVEN.digits(&source.tiles), GIVEN.number(source.first[0]));
        KeyRangesLaunch::new(
            tiles,
            self.digits(&source.ranges),
            first_key,
            self.number(size(&source.ranges)),
        )
    }

    /// One layer for the scatter kernel, whose cubes of `units` share out its key ranges evenly.
    pub fn layer(
        self,
        input: &Input,
        (source, run): &(TileSource, u64),
        table: Option<&Handle>,
        units: u32,
    ) -> StoredBlocksLaunch {
        let lookup = |(keys, table): (&BlockKeys, _)| {
            LookupLaunch::new(
                buffer(&keys.handle, 1),
                buffer(table, 2),
                self.digits(&source.places),
            )
        };
        let block_size = input.keys.as_ref().map_or(0, |keys| keys.block_size.into());
        StoredBlocksLaunch::new(
            buffer(&input.data, 1),
            input.keys.as_ref().zip(table).map(lookup).into(),
            self.ranges(source),
            self.digits(&source.in_block),
            self.divisor(size(&source.in_block)),
            self.if_small(block_size).number(block_size),
            GIVEN.number(source.first[1]),
            self.number(source.first[2]),
            self.divisor((u64::from(units) / size(&source.ranges).next_power_of_two()).max(1)),
            if *run < LONG_RUN { 2 } else { 1 },
            *run as u32,
            input.bits,
        )
    }

    pub fn tiles(self, axes: &[TileAxis], margin: u64, shape: TileShape) -> TilesLaunch {
        let axis = |(index, axis): (usize, &TileAxis)| {
            let [offset, extent, stride] =
                [axis.offset, axis.extent, axis.stride].map(|size| GIVEN.number(size));
            KernelTileAxisLaunch::new(
                // The outermost axis takes what the others leave, and divides by nothing.
                GIVEN.divisor(if index + 1 < axes.len() { axis.tiles } else { 1 }),
                self.divisor(axis.side),
                offset,
                extent,
                stride,
            )
        };
        let elements = self.number(count(axes.iter().map(|axis| axis.side)));
        TilesLaunch::new(
            axes.iter().enumerate().map(axis).collect(),
            tile_count(axes) as u32,
            elements,
            GIVEN.number(margin),
            shape,
        )
    }
}

pub(super) fn tile_count(axes: &[TileAxis]) -> u64 {
    count(axes.iter().map(|axis| axis.tiles)) as u64
}
