//! From the storage to the output: each thread places the elements of the batches that it reads.
//!
//! In general each element is followed up through the layout by itself. Blocks allow a shortcut, since
//! every block lands in the output in the same shape. In an output of 4 x 6, a block of 2 x 3 is two
//! runs of 3 elements: from element 0 of the block to its corner in the output, and from element 3 to
//! 6 elements past the corner. That is worked out once, and then only each block's corner is followed.

use super::SharedOutput;
use crate::{
    Result,
    layout::{Points, Stage, count, extents, position, row_major},
    plan::{Gather, Layer, Window},
    storage::Batch,
    system::watch,
};

/// Places the stored elements. If the storage is sparse, the output must hold the fill already.
pub(super) fn scatter(gather: &Gather, output: &SharedOutput) -> Result<()> {
    let (shape, strides) = (gather.shape(), row_major(&gather.shape()));
    gather.for_each_invertible(u64::MAX, &mut |Window { corner, gather }| {
        let start = position(corner, &shape);
        for layer in gather.layers() {
            let (runs, selection) = (BlockRuns::new(layer, &strides), layer.select());
            let whole_dims = if runs.is_some() { 0 } else { dims_copied_whole(layer, &shape) };
            gather.storage.walk_selection(&selection, |batch| {
                let (values, size) = (layer.values(&batch)?, batch.block_size());
                let len = batch.run(whole_dims);
                let mut place = |found: Points| {
                    let positions =
                        found.positions(&strides).into_iter().map(|to| (start + to) as usize);
                    output.copy_runs(&values, len, found.sources.iter().copied().zip(positions));
                    // Under a broadcast, one batch can fill all of a large output.
                    watch::checkpoint().is_ok()
                };
                match &runs {
                    Some(runs) => {
                        let cut = runs.copy_uncut_blocks(&batch, &values, start, output);
                        layer.locate(
                            &batch,
                            cut.into_iter().flat_map(|block| block * size..(block + 1) * size),
                            &mut place,
                        );
                    }
                    None => layer.locate_selected(&batch, &selection, whole_dims, &mut place),
                }
                watch::checkpoint()
            })?;
        }
        Ok(())
    })
}

/// How many of a block's last dimensions lie in an output of `shape` as they do in the block, such
/// as the rows of a dense matrix under a take of rows. Those are copied as one run.
fn dims_copied_whole(layer: Layer, shape: &[u64]) -> usize {
    let storage = &layer.gather.storage;
    if layer.gather.mirror.is_some() {
        return 0;
    }
    // A run ends with the first axis along which the layer's window is not all of the output.
    let window = layer.layout.shape();
    let spanned = window.iter().zip(shape).rev().take_while(|(part, all)| part == all).count();
    layer.layout.intact_axes().min(spanned + 1).min(storage.shape.len() - storage.tail)
}

/// A block with more runs is placed element by element, since their list would outgrow the cache.
const MOST_RUNS: u64 = 1 << 16;

/// The runs that every block has, when a block lies in the output as one strided box.
struct BlockRuns<'a> {
    stage: &'a Stage,
    strides: &'a [u64],
    /// How far a block reaches past its first element along each axis.
    reach: Vec<u64>,
    /// The elements of each run.
    len: usize,
    /// Each run's start in the block, and in the output from the block's first element.
    starts: Vec<(usize, usize)>,
    /// `[first, a, b]`, if no block is cut and block `(i, j)` starts at `first + a * i + b * j`.
    linear: Option<[u64; 3]>,
}

impl<'a> BlockRuns<'a> {
    fn new(layer: Layer<'a>, strides: &'a [u64]) -> Option<Self> {
        let simple = layer.gather.storage.is_sparse()
            && layer.gather.mirror.is_none()
            && layer.layout.repeats() == 1
            && !layer.layout.is_empty();
        let stage = layer.layout.single_stage().filter(|_| simple)?;
        let (tail, bounds) = (layer.gather.storage.tail, stage.bounds());
        let mut reach = vec![0; stage.axes.len()];
        for (axis, digit, weight) in stage.placed_digits().filter(|(_, digit, _)| digit.dim >= tail)
        {
            reach[axis] += (digit.extent - 1) * weight;
        }
        // A block that reaches further than the view is always cut, so there is nothing to gain. Its
        // size and its strides may not even fit in 64 bits.
        if reach.iter().zip(&stage.axes).any(|(&reach, axis)| reach >= axis.extent)
            || count(extents(&bounds[tail..])) >= 1 << 63
        {
            return None;
        }
        let block_strides = row_major(&extents(&bounds[tail..]));
        let first = (tail..bounds.len())
            .map(|dim| (stage.base[dim] as u64 - bounds[dim].start) * block_strides[dim - tail]);
        let (mut len, mut starts) = (1, vec![(first.sum::<u64>() as usize, 0)]);
        for (index, axis) in stage.axes.iter().enumerate().rev() {
            for (digit, weight) in axis.weighted().filter(|(digit, _)| digit.dim >= tail) {
                let from = (digit.stride * block_strides[digit.dim - tail] as i64) as isize;
                let to = (weight * strides[index]) as usize;
                // A digit that goes on where the run ends, on both sides, makes the run longer. Any
                // other digit repeats all the runs so far.
                if (from, to) == (len as isize, len) {
                    len *= digit.extent as usize;
                    continue;
                }
                if starts.len() as u64 * digit.extent > MOST_RUNS {
                    return None;
                }
                let shifted = |k: usize| {
                    starts
                        .iter()
                        .map(move |&(a, b)| (a.wrapping_add_signed(k as isize * from), b + k * to))
                };
                starts = (0..digit.extent as usize).flat_map(shifted).collect();
            }
        }
        let linear = linear(stage, strides).filter(|_| tail == 2);
        (len * starts.len() > 1 || linear.is_some()).then_some(Self {
            stage,
            strides,
            reach,
            len,
            starts,
            linear,
        })
    }

    /// Copies the blocks that lie wholly in the view, and gives those that its edge cuts.
    fn copy_uncut_blocks(
        &self,
        batch: &Batch,
        values: &[u8],
        start: u64,
        output: &SharedOutput,
    ) -> Vec<usize> {
        if let Some([first, a, b]) = self.linear {
            let corner = move |(&row, &column): (&u64, &u64)| {
                start
                    .wrapping_add(first)
                    .wrapping_add(row.wrapping_mul(a))
                    .wrapping_add(column.wrapping_mul(b))
            };
            let corners = batch.columns[0].iter().zip(&batch.columns[1]).map(corner);
            self.copy(values, batch.block_size(), corners.enumerate(), output);
            return Vec::new();
        }
        let blocks =
            Points { columns: batch.columns.clone(), sources: (0..batch.blocks()).collect() };
        let mut found = self.stage.locate_uncut(blocks);
        let mut whole = vec![true; found.sources.len()];
        for ((column, axis), &reach) in
            found.columns.iter_mut().zip(&self.stage.axes).zip(&self.reach)
        {
            for (x, whole) in column.iter_mut().zip(&mut whole) {
                *x = x.wrapping_sub(axis.offset);
                *whole &= *x < axis.extent.saturating_sub(reach);
            }
        }
        let cut = found
            .sources
            .iter()
            .zip(&whole)
            .filter(|(_, whole)| !**whole)
            .map(|(&block, _)| block)
            .collect();
        found.retain(&whole);
        let corners = found.positions(self.strides).into_iter().map(|corner| start + corner);
        self.copy(values, batch.block_size(), found.sources.into_iter().zip(corners), output);
        cut
    }

    #[inline(always)]
    fn copy(
        &self,
        values: &[u8],
        size: usize,
        blocks: impl Iterator<Item = (usize, u64)>,
        output: &SharedOutput,
    ) {
        let run = |(block, corner): (usize, u64), (from, to): (usize, usize)| {
            (block * size + from, corner as usize + to)
        };
        match self.starts[..] {
            [only] => output.copy_runs(values, self.len, blocks.map(|block| run(block, only))),
            _ => {
                let runs = blocks
                    .flat_map(|block| self.starts.iter().map(move |&start| run(block, start)));
                output.copy_runs(values, self.len, runs);
            }
        }
    }
}

/// [`BlockRuns::linear`], which exists if each of a block's two coordinates is one digit of an uncut
/// axis. This is the path of CSR, COO and BSR, which then place an entry with two multiplications.
fn linear(stage: &Stage, strides: &[u64]) -> Option<[u64; 3]> {
    let mut terms = [0_u64; 3];
    for (axis, stride) in stage.axes.iter().zip(strides) {
        if !axis.is_uncut() {
            return None;
        }
        for (digit, weight) in axis.weighted().filter(|(digit, _)| digit.dim < 2) {
            if digit.stride.abs() != 1 || terms[1 + digit.dim] != 0 {
                return None;
            }
            let factor = (weight * stride).wrapping_mul(digit.stride as u64);
            terms[1 + digit.dim] = factor;
            terms[0] = terms[0].wrapping_sub(factor.wrapping_mul(stage.base[digit.dim] as u64));
        }
    }
    Some(terms)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Device, Format, Tensor};

    #[test]
    fn the_example() -> Result<()> {
        let ones = Tensor::from_ndarray(ndarray::Array2::<f32>::ones((4, 6)))?;
        let gather = ones.encode(&Format::Bsr([2, 3]).into())?.values(&Device::Cpu)?;
        let runs = BlockRuns::new(gather.layers()[0], &[6, 1]).unwrap();
        assert_eq!((runs.len, runs.starts), (3, vec![(0, 0), (3, 6)]));
        Ok(())
    }
}
