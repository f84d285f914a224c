//! Plans as the arguments of kernels. A number that wraps around in 32 bits is meant to.

use binsparse_kernels::{
    CUBE_UNITS,
    float::{Dequantization, Format},
    gather::{KeysLaunch, SourceLaunch, Step},
    index::{InstructionLaunch, ProgramLaunch, Take, Term as KernelTerm, TermLaunch},
    output::OutputArgs,
    scatter::{LayerLaunch, LookupLaunch, SegmentsLaunch},
    tile::{TileAxisLaunch, TileShape, TilesLaunch},
};
use cubecl::{prelude::*, server::Handle};

use super::inputs::{Input, Inputs};
use crate::{
    DType, bits,
    layout::{Edge, Program, count},
    plan::{KEY, Term, TileAxis, TileSource, size},
    scalar::Minifloat,
};

/// The whole of a buffer, as elements of `words` words.
pub(super) fn buffer(handle: &Handle, words: u32) -> BufferArg {
    // SAFETY: the length is the handle's own.
    unsafe {
        BufferArg::from_raw_parts(
            handle.clone(),
            (handle.size_in_used() / 4) as usize / words as usize * words as usize,
        )
    }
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

/// At least `cubes` cubes. One dimension of a grid ends at 65,535.
pub(super) fn cubes(cubes: u64) -> CubeCount {
    let rows = cubes.div_ceil(65_535).max(1);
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
    Format { bits, exponent, largest, has_infinity }
}

impl Inputs {
    pub fn formats(&self) -> Option<Dequantization> {
        let scales = self.scales.as_ref()?;
        Some(Dequantization {
            codes: format(scales.codes),
            scales: format(scales.dtype),
            values: format(self.dtype),
        })
    }

    pub fn fill_words(&self) -> SequenceArg<u32> {
        let pattern = bits::repeat(self.fill, self.dtype.bits());
        (0..4).map(|word| (pattern >> (32 * word)) as u32).collect()
    }
}

pub(super) fn program(program: &Program) -> ProgramLaunch {
    let instructions = program.instructions.iter().map(|instruction| {
        let take = match (instruction.radix, instruction.edge) {
            (None, _) => Take::Rest,
            (_, None) => Take::Digit,
            (_, Some(Edge::Last)) => Take::RisingDigit,
            (_, Some(Edge::First)) => Take::FallingDigit,
        };
        let radix = instruction.radix.unwrap_or(1) as u32;
        InstructionLaunch::new(
            radix,
            radix,
            instruction.stride as u32,
            instruction.source,
            instruction.target,
            take,
        )
    });
    ProgramLaunch::new(
        program.initial.iter().map(|&start| start as u32).collect(),
        instructions.collect(),
    )
}

pub(super) fn source(input: &Input, layout: &Program) -> SourceLaunch {
    let (step, stride) = match layout.step {
        Some((_, 0)) => (Step::Constant, 0),
        None | Some((KEY, _)) => (Step::Single, 0),
        Some((_, 1)) => (Step::Forward, 1),
        Some((_, -1)) => (Step::Backward, -1),
        Some((_, stride)) => (Step::Strided, stride),
    };
    let keys = input
        .keys
        .as_ref()
        .map(|keys| KeysLaunch::new(buffer(&keys.handle, 1), keys.count, keys.block_size));
    SourceLaunch::new(
        buffer(&input.data, 1),
        keys.into(),
        program(layout),
        stride as u32,
        step,
        input.bits,
    )
}

pub(super) fn terms(terms: &[Term]) -> SequenceArg<KernelTerm> {
    terms
        .iter()
        .map(|term| TermLaunch::new(term.extent as u32, term.adds[0] as u32, term.adds[1] as u32))
        .collect()
}

pub(super) fn segments(source: &TileSource) -> SegmentsLaunch {
    SegmentsLaunch::new(
        terms(&source.tiles),
        terms(&source.segments),
        source.first[0] as u32,
        size(&source.segments) as u32,
    )
}

pub(super) fn layer(
    input: &Input,
    source: &TileSource,
    run: u64,
    table: Option<&Handle>,
) -> LayerLaunch {
    let keys = input.keys.as_ref().zip(table);
    let index = keys.map(|(keys, table)| {
        LookupLaunch::new(buffer(&keys.handle, 1), buffer(table, 2), terms(&source.places))
    });
    let lanes =
        CUBE_UNITS.ilog2().saturating_sub(size(&source.segments).next_power_of_two().ilog2());
    let runs = size(&source.tail) as u32;
    LayerLaunch::new(
        buffer(&input.data, 1),
        index.into(),
        segments(source),
        lanes,
        terms(&source.tail),
        runs,
        runs,
        input.keys.as_ref().map_or(0, |keys| keys.block_size),
        source.first[1] as u32,
        source.first[2] as u32,
        run as u32,
        input.bits,
    )
}

pub(super) fn tile_count(axes: &[TileAxis]) -> u64 {
    count(axes.iter().map(|axis| axis.tiles)) as u64
}

pub(super) fn tiles(axes: &[TileAxis], lead: u64, padded: bool, shape: TileShape) -> TilesLaunch {
    let axis = |axis: &TileAxis| {
        let take = axis.take as u32;
        TileAxisLaunch::new(
            axis.tiles as u32,
            take,
            take,
            axis.offset as u32,
            axis.extent as u32,
            axis.stride as u32,
        )
    };
    let elements = count(axes.iter().map(|axis| axis.take)) as u32;
    let row_words = (axes[0].take as u32 * shape.bits).div_ceil(32) + 1;
    TilesLaunch::new(
        axes.iter().map(axis).collect(),
        tile_count(axes) as u32,
        elements,
        lead as u32,
        row_words,
        padded.into(),
        shape,
    )
}
