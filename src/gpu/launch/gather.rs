//! The arguments of the gather kernel.

use binsparse_kernels::{
    CUBE_UNITS,
    across::{BoxShape, BoxesLaunch, EDGE_CHUNKS, LANES},
    gather::{RowsLaunch, SecondArgs, gather},
    index::ListsLaunch,
};
use cubecl::server::Handle;

use super::{Launch, Placement, VECTOR_WORDS, widest_chunk};
use crate::{
    Gpu,
    gpu::{
        arguments::{self, GIVEN, buffer, cube, cubes, fill_words},
        input::{Input, bind},
        upload::Inputs,
    },
    layout::{Layout, Program, count},
};

/// The chunks that a unit of the gather kernel writes. Two halve the cost of loading the arguments.
const CHUNKS_PER_UNIT: u32 = 2;
/// The same where it has the loads of all of them under way at once.
const ALIGNED_CHUNKS_PER_UNIT: u32 = 4;

/// The layouts of a gather, over an output of so many `rows`. Unless rows are padded, that is one.
pub(super) struct Programs {
    rows: u64,
    layers: Vec<Program>,
    triangle: Option<Program>,
    operands: Vec<Program>,
    /// The index lists of all of them.
    lists: Option<Handle>,
    /// Whether chunks of four words can take the kernel's short way for whole rows.
    aligned: bool,
    /// The same for a transposed matrix.
    boxes: Option<BoxShape>,
}

impl Programs {
    pub fn new(gpu: &Gpu, inputs: &Inputs, placement: Placement, bits: u64) -> Self {
        let shape = inputs.layers[0].layout.shape();
        let rows = placement.pitch.map_or(1, |_| count(&shape[..shape.len() - 1]) as u64);
        let program = |layout: &Layout| layout.flattened(rows).program();
        let layers = inputs.layers.iter().map(|input| program(&input.layout)).collect();
        let operands = inputs.formula.iter().flat_map(|formula| formula.operands.operands());
        let operands = operands.map(|(_, operand)| program(&operand.input.layout)).collect();
        let triangle = inputs.triangle.as_ref().map(program);
        let aligned = inputs.is_aligned(u64::from(32 * VECTOR_WORDS) / bits, placement.start);
        let mut all = Self {
            rows,
            layers,
            triangle,
            operands,
            lists: None,
            aligned,
            boxes: inputs.boxes(placement.start),
        };
        let programs = all.layers.iter_mut().chain(&mut all.triangle).chain(&mut all.operands);
        let lists = Program::join_lists(programs);
        Self { lists: (!lists.is_empty()).then(|| gpu.send(&lists)), ..all }
    }
}

impl Launch {
    pub(super) fn gather(
        &self,
        gpu: &Gpu,
        programs: &Programs,
        output: &Handle,
        faults: Option<&Handle>,
    ) {
        let Self { inputs, fixed, .. } = self;
        let Programs { rows, layers, triangle, operands, lists, aligned, boxes } = programs;
        let (output, margin) = bind(output, self.placement.start, self.bits);
        let width = widest_chunk(&output);
        let boxes = boxes.filter(|_| width == VECTOR_WORDS);
        let aligned = *aligned && width == VECTOR_WORDS && boxes.is_none();
        let stands_still = |program: &Program| program.step.is_none_or(|(_, stride)| stride == 0);
        // A box is not cut into runs, so each of its columns may have operands of its own.
        let shared = boxes.is_none() && (aligned || operands.iter().all(stands_still));
        let source = |layer: usize| fixed.source(&inputs.layers[layer], &layers[layer]);
        let second = match (triangle, inputs.formula.as_ref().zip(faults)) {
            (_, Some((formula, faults))) => SecondArgs::Formula(formula.for_gather(
                *fixed,
                operands,
                shared,
                inputs.dtype,
                faults,
            )),
            (Some(triangle), None) => SecondArgs::Mirror(source(0), fixed.program(triangle)),
            (None, None) => SecondArgs::Nothing,
        };
        let columns = count(inputs.layers[0].layout.shape()) as u64 / rows;
        let pitch = self.placement.pitch.filter(|_| *rows > 1);
        let total = pitch.map_or(columns, |pitch| rows * pitch);
        let per_unit = if aligned { ALIGNED_CHUNKS_PER_UNIT } else { CHUNKS_PER_UNIT };
        // After the margin, the window may start inside a chunk, and so touch one more.
        let chunks = (total * self.bits).div_ceil(32 * u64::from(width)) + 1;
        let mut cube_count = chunks.div_ceil((per_unit * CUBE_UNITS).into());
        let boxes = boxes.map(|shape| {
            let (boxes, cubes) = cut_into_boxes(&inputs.layers[0], shape);
            cube_count = cubes;
            boxes
        });
        let pitch = pitch.map(|pitch| GIVEN.divisor(pitch)).into();
        let (margin, total, columns) = (GIVEN.number(margin), total as u32, columns as u32);
        let rows = RowsLaunch::new(margin, total, columns, pitch, per_unit, aligned, boxes.into());

        let (values, output) = (source(layers.len() - 1), arguments::output(&output, width));
        // SAFETY: reads are clamped to their buffers, and writes end with the window, which
        // lies in the output.
        unsafe {
            gather::launch_unchecked(
                gpu.client(),
                cubes(cube_count),
                cube(),
                values,
                second,
                ListsLaunch::new(lists.as_ref().map(|lists| buffer(lists, 1)).into()),
                rows,
                fill_words(inputs.fill, inputs.dtype),
                output,
                self.bits as u32,
                width as usize,
            );
        }
    }
}

/// The boxes of a transposed matrix of `codes`, and the cubes that write them.
fn cut_into_boxes(codes: &Input, shape: BoxShape) -> (BoxesLaunch, u64) {
    let [rows, columns] = [0, 1].map(|axis| codes.layout.shape()[axis] as u32);
    let (along, down) = ((columns - shape.width()) / shape.size + 1, rows / shape.height);
    let edges = if shape.excess > 0 { rows * EDGE_CHUNKS } else { 0 };
    let (row_cubes, edge_cubes) = (along.div_ceil(LANES), edges.div_ceil(CUBE_UNITS));
    let cubes = edge_cubes + row_cubes * down.div_ceil(CUBE_UNITS / LANES);
    let (codes, row_cubes) = (buffer(&codes.data, 4), GIVEN.divisor(row_cubes.into()));
    (BoxesLaunch::new(codes, columns, along, row_cubes, down, edge_cubes, shape), cubes.into())
}
