//! The choice of a kernel for one launch, from the structure of its layouts.
//!
//! `gather` can do anything, so the other two are chosen where they apply and are faster. For a matrix
//! of 1024 x 1024 `float32` values:
//!
//! | The storage and the view | Kernel | Why |
//! | --- | --- | --- |
//! | Dense, with its rows reversed | `gather` | Rows are long runs, which it copies whole |
//! | Dense, transposed | `transpose` | Each element of a row lies in another memory line |
//! | CSR | `scatter` | The work follows the stored entries, and nothing is searched |
//! | CSR, through a list of columns | `gather` | Tiles need a layout of one stage |

use num_integer::gcd;

use super::tiling::{
    KEY, TileAxis, TileDigit, TileSource, alignment, choose_tile, join_rows, size, tile_axes,
    tile_digits,
};
use crate::layout::{Layout, Stage, count, extents, row_major};
use crate::plan::{Gather, Layer, Mirror};

/// Indices inside a launch stay below this, which leaves tiles room to overhang in 31 bits.
pub(crate) const LAUNCH_LIMIT: u64 = 1 << 30;

/// The index lists of a layout take at most 32 MiB in a launch. Every device binds four times that.
const MOST_LISTED: u64 = 1 << 23;
/// A memory line of a GPU.
const LINE_BITS: u64 = 1024;
/// What one unit of the gather kernel writes at once. Shorter runs leave most of its work unused.
const CHUNK_BITS: u64 = 128;
/// With at most one element in this many stored, tiles are faster without shared memory.
const VERY_SPARSE: u128 = 50;
/// Small tiles have this fraction of the shared memory. More of their cubes then run at once.
const SMALL_TILES: u64 = 4;
/// Wide tiles have rows this many times as long as usual.
const WIDE_TILES: u64 = 4;
/// Each key range costs 64 bits of table and a load, so it must serve this many bits of the output.
const BITS_PER_RANGE: u64 = 256;
/// So few key ranges in a tile are always cheap enough.
const FEW_RANGES: u64 = 4;
/// Tiles may cover this many times the output's elements, counting what hangs over its edges.
const MOST_OVERHANG: u128 = 4;
/// A small output may be covered by this many tiles, however empty they are.
const SPARE_SCATTER_TILES: u128 = 16;
/// The same for the transpose kernel, which does all its work for an empty tile too.
const SPARE_TRANSPOSE_TILES: u128 = 4;
/// A tile must use at least one part in this many of its shared memory.
const EMPTIEST_TILE: u128 = 16;
/// Even a small tile may keep this many scales, which is a few for each unit of its cube.
const FEW_SCALES: u64 = 1024;
/// The rows of a transposed tile fill at least a sector of 32 bytes, the least that a GPU writes.
const LEAST_ROW_WORDS: u64 = 8;

/// The elements that a unit of the scatter kernel moves together: four, or a word of 4-bit ones.
fn longest_run(bits: u64) -> u64 {
    if bits < 8 { 8 } else { 4 }
}

/// What one launch must do, in elements of at most 32 bits.
#[derive(Clone)]
pub(crate) struct Job {
    /// For each layer, the layout from the output to a key and an offset in a block. A mirror is first.
    pub layers: Vec<Layout>,
    pub sparse: bool,
    pub tests_triangle: bool,
    pub scaled: bool,
    /// The stored elements, if that is known.
    pub stored: Option<u64>,
    /// The bits of an output element.
    pub bits: u64,
    /// The output's elements from row to row, if rows are padded.
    pub pitch: Option<u64>,
    /// The words of shared memory that a tile may have.
    pub tile_words: u64,
    /// Whether the kernel runs as CUDA, whose costs differ from those of a shader.
    pub is_cuda: bool,
    /// Whether a tile has only one coordinate of the first axis.
    pub by_rows: bool,
}

pub(crate) enum Kernel {
    /// Each unit finds its own part of the output, a run at a time.
    Gather,
    /// Stored elements are placed in tiles.
    Scatter(Scatter),
    /// Tiles of a dense source are read by columns and written by rows.
    Transpose(Transpose),
}

pub(crate) struct Scatter {
    /// The words of a tile.
    pub words: u64,
    /// Whether the elements go straight to the output, over its fill.
    pub overwrites: bool,
    pub axes: Vec<TileAxis>,
    /// For each layer, where its elements are, and the length of its runs.
    pub sources: Vec<(TileSource, u64)>,
}

/// Blocks of a quantization that each lie in one tile.
pub(crate) struct Nesting {
    pub blocks: u64,
    /// From a local index to the number of its block, which is the second sum.
    pub to_block: Vec<TileDigit>,
    /// From the number of a block to its first local index, likewise.
    pub to_corner: Vec<TileDigit>,
}

impl Scatter {
    /// How these blocks, which start at the output's corner, lie in the tiles; `None` if one
    /// crosses a tile's edge, or if a tile has no room for their scales.
    pub fn nesting(&self, block: &[u64]) -> Option<Nesting> {
        let (mut to_block, mut to_corner, mut blocks, mut local) = (Vec::new(), Vec::new(), 1, 1);
        for (axis, &block) in self.axes.iter().zip(block.iter().rev()) {
            let block = if block >= axis.extent && axis.tiles == 1 { axis.side } else { block };
            if !axis.side.is_multiple_of(block) || !axis.offset.is_multiple_of(block) {
                return None;
            }
            let along = axis.side / block;
            to_block.extend([
                TileDigit { extent: block, adds: [0, 0] },
                TileDigit { extent: along, adds: [0, blocks as i64] },
            ]);
            to_corner.push(TileDigit { extent: along, adds: [0, (local * block) as i64] });
            (blocks, local) = (blocks * along, local * axis.side);
        }
        [&mut to_block, &mut to_corner]
            .into_iter()
            .for_each(|digits| digits.retain(|digit| digit.extent > 1));
        (blocks <= self.words.max(FEW_SCALES) && self.words + blocks <= super::TILE_WORDS)
            .then_some(Nesting { blocks, to_block, to_corner })
    }
}

pub(crate) struct Transpose {
    pub axes: Vec<TileAxis>,
    /// From the number of a tile to its position in the source, counted from `start`.
    pub tiles: Vec<TileDigit>,
    pub start: i64,
    /// The elements of the source from one column to the next.
    pub stride: i64,
    /// Whether going down a column goes backward in the source.
    pub flipped: bool,
    /// The words of a tile's column, and of its row.
    pub column_words: u64,
    pub row_words: u64,
}

impl Layout {
    /// The layout that a kernel runs, for the part `region` of a storage whose blocks span the
    /// dimensions from `tail` on. It gives a key and an offset in a block, each row-major within
    /// the region. Kernels move at most a word, so an element of several `words` becomes an axis.
    pub fn addressed(&self, region: &[std::ops::Range<u64>], tail: usize, words: u64) -> Self {
        let mut shape = extents(region);
        let mut layout = self.clone().relative_to(region);
        if words > 1 {
            shape.push(words);
            layout = layout.with_inner_axis(words);
        }
        let strides =
            |dim, shape| row_major(shape).into_iter().map(move |stride| (dim, stride as i64));
        let strides: Vec<_> =
            strides(KEY, &shape[..tail]).chain(strides(1, &shape[tail..])).collect();
        layout.linearized(&strides, 2)
    }

    /// Whether every coordinate above the stored ones is small enough for a launch.
    pub fn fits_launch(&self) -> bool {
        let mut axes = self.stages().iter().flat_map(|stage| &stage.axes);
        axes.all(|axis| axis.uncut() <= LAUNCH_LIMIT.into())
            && self.lists().map(|list| list.len()).sum::<u64>() <= MOST_LISTED
    }
}

impl Gather {
    /// The words of one output element.
    pub fn words(&self) -> u64 {
        self.dtype().words()
    }

    /// Whether a launch can number the blocks that the view reaches, and its triangle.
    pub fn is_addressable(&self) -> bool {
        let has_keys = |layer: &Layer| {
            let blocks = count(extents(&layer.layout.bounds()[..self.storage.tail]));
            layer.layout.fits_launch() && blocks <= LAUNCH_LIMIT.into()
        };
        let is_near = |Mirror { matrix, .. }: &Mirror| {
            matrix.fits_launch() && extents(&matrix.bounds()).iter().all(|&e| e <= LAUNCH_LIMIT / 2)
        };
        self.layers().iter().all(has_keys) && self.mirror.iter().all(is_near)
    }
}

impl Job {
    pub fn kernel(&self) -> Kernel {
        if self.tests_triangle || self.scaled && !self.sparse {
            return Kernel::Gather;
        }
        // A single layer may take whichever shape has the longest rows. Two must keep the same one.
        let layers = match &self.layers[..] {
            [only] => vec![only.clone().coalesced(self.pitch.is_some())],
            layers => layers.to_vec(),
        };
        let stages: Option<Vec<&Stage>> = layers.iter().map(Layout::single_stage).collect();
        let Some(stages) = stages else { return Kernel::Gather };
        if !self.sparse {
            if self.has_long_runs(stages[0]) {
                return Kernel::Gather;
            }
            if let Some(transpose) = self.transpose(stages[0]) {
                return Kernel::Transpose(transpose);
            }
        }
        let mut scatter = self.best_tiles(&stages);
        scatter.iter_mut().for_each(|scatter| join_rows(&mut scatter.axes));
        scatter.map_or(Kernel::Gather, Kernel::Scatter)
    }

    /// Tiles from which any list of a sparse tensor's rows can be built.
    pub fn row_tiles(&self) -> Option<Scatter> {
        let stages: Option<Vec<&Stage>> = self.layers.iter().map(Layout::single_stage).collect();
        let stages = stages.filter(|_| self.sparse && !self.tests_triangle)?;
        let mut scatter = Self { by_rows: true, ..self.clone() }.best_tiles(&stages)?;
        let rows = scatter.axes.pop();
        join_rows(&mut scatter.axes);
        scatter.axes.extend(rows);
        Some(scatter)
    }

    fn best_tiles(&self, stages: &[&Stage]) -> Option<Scatter> {
        let few = self
            .stored
            .is_some_and(|stored| u128::from(stored) * VERY_SPARSE <= count(stages[0].shape()));
        let direct = (few && self.bits == 32 && !self.scaled)
            .then(|| self.scatter_in((self.tile_words, 1), stages, None, BITS_PER_RANGE));
        match direct.flatten().filter(|tiles| self.keeps_lines_whole(tiles)) {
            Some(tiles) => Some(Scatter { overwrites: true, ..tiles }),
            None => {
                let tiles =
                    self.scatter(stages, None).filter(|_| self.sparse || self.bits == 32)?;
                Some(self.wider_than(&tiles, stages).unwrap_or(tiles))
            }
        }
    }

    /// Under CUDA, a memory line that two cubes share costs about twice its time. If `tiles` have many,
    /// these have a quarter as many.
    fn wider_than(&self, tiles: &Scatter, stages: &[&Stage]) -> Option<Scatter> {
        (self.is_cuda && self.sparse && !self.keeps_lines_whole(tiles))
            .then(|| self.scatter_in((self.tile_words, WIDE_TILES), stages, None, BITS_PER_RANGE))
            .flatten()
            .filter(|wide| self.keeps_lines_whole(wide))
    }

    fn has_long_runs(&self, stage: &Stage) -> bool {
        let inner = stage.digits().last();
        inner.is_none_or(|digit| digit.stride.abs() <= 1 && digit.extent * self.bits > CHUNK_BITS)
    }

    fn output_strides(&self, stage: &Stage) -> Vec<u64> {
        let mut shape = stage.shape();
        shape.last_mut().into_iter().zip(self.pitch).for_each(|(row, pitch)| *row = pitch);
        row_major(&shape)
    }

    /// Tiles for these stages, whose runs cross no multiple of `boundary` along the last axis.
    /// Small tiles hide the waits for memory best, so they are taken unless they would need many key
    /// ranges or cut many memory lines.
    pub fn scatter(&self, stages: &[&Stage], boundary: Option<u64>) -> Option<Scatter> {
        let small = self
            .scatter_in((self.tile_words / SMALL_TILES, 1), stages, boundary, 2 * BITS_PER_RANGE)
            .filter(|tiles| self.keeps_lines_whole(tiles));
        small.or_else(|| self.scatter_in((self.tile_words, 1), stages, boundary, BITS_PER_RANGE))
    }

    /// Whether few memory lines are shared between tiles: rows are long, or start and end on lines.
    fn keeps_lines_whole(&self, tiles: &Scatter) -> bool {
        let mut rows = tiles.axes.clone();
        join_rows(&mut rows);
        rows[0].side * self.bits > 2 * LINE_BITS || alignment(&rows, 0, self.bits) >= LINE_BITS
    }

    /// Tiles of `words`, so many `times` as wide as usual, if they suit the stages and each key range
    /// serves `range_bits` of the output.
    fn scatter_in(
        &self,
        (words, times): (u64, u64),
        stages: &[&Stage],
        boundary: Option<u64>,
        range_bits: u64,
    ) -> Option<Scatter> {
        let capacity = words * 32 / self.bits;
        // A square tile suits either stored order, but a row is at least a memory line.
        let row = times * (1 << (capacity.ilog2() / 2)).max(LINE_BITS / self.bits);
        let thin = usize::from(self.by_rows);
        let inner = |stage: &&Stage| Stage { axes: stage.axes[thin..].into(), ..(*stage).clone() };
        let inner = Vec::from_iter(stages.iter().map(inner));
        let tile = [vec![1; thin], choose_tile(&Vec::from_iter(&inner), row, capacity)].concat();
        let axes = tile_axes(stages[0], &tile, &self.output_strides(stages[0]));
        let cut = |stage: &&Stage| {
            stage.axes.iter().map(|axis| (axis.offset, axis.uncut())).collect::<Vec<_>>()
        };
        // Both layers go into the same tiles, so they must be cut at the same places.
        let cut_alike = stages.iter().all(|stage| cut(stage) == cut(&stages[0]));
        // A digit without small factors can leave a tile with next to nothing.
        let well_filled =
            EMPTIEST_TILE * count(&tile) >= count(inner[0].shape()).min(capacity.into());
        let spare = SPARE_SCATTER_TILES * u128::from(capacity);
        if !(cut_alike && well_filled && overhang_little(&axes, spare)) {
            return None;
        }
        // A run must not cross a boundary, wherever in the output its tile starts.
        let within = boundary.map_or(0, |step| gcd(step, gcd(axes[0].side, axes[0].offset)));
        let source = |stage: &&Stage| {
            let mut source = TileSource::new(stage, &tile)?;
            let run = source.group_runs(longest_run(self.bits), within);
            let ranges = size(&source.ranges);
            (ranges <= FEW_RANGES
                || u128::from(ranges * range_bits) <= count(&tile) * u128::from(self.bits))
            .then_some((source, run))
        };
        Some(Scatter {
            words,
            overwrites: false,
            axes,
            sources: stages.iter().map(source).collect::<Option<_>>()?,
        })
    }

    /// Tiles for the transpose kernel, if the source lies together along an axis other than the last.
    fn transpose(&self, stage: &Stage) -> Option<Transpose> {
        let last = stage.axes.len() - 1;
        let lone = |axis: usize| {
            stage.axes[axis].digits.first().filter(|_| stage.axes[axis].digits.len() == 1)
        };
        let down =
            (0..last).rfind(|&axis| lone(axis).is_some_and(|digit| digit.stride.abs() == 1))?;
        let (flipped, stride) = (lone(down)?.stride < 0, lone(last)?.stride);
        // Each unit turns a square with one word to a side.
        let side = 32 / self.bits;
        let row_words = (1 << ((self.tile_words / side).ilog2() / 2)).max(LEAST_ROW_WORDS);

        let mut tile = vec![1; last + 1];
        (tile[down], tile[last]) = (self.tile_words / row_words, row_words * side);
        let axes = tile_axes(stage, &tile, &self.output_strides(stage));
        let start = stage.base[1] - if flipped { tile[down] as i64 - 1 } else { 0 };
        let tiles = tile_digits(stage, &tile)?;
        (tile[down] >= side && overhang_little(&axes, SPARE_TRANSPOSE_TILES * count(&tile)))
            .then_some(Transpose {
                axes,
                tiles,
                start,
                stride,
                flipped,
                column_words: tile[down] / side,
                row_words,
            })
    }
}

/// Whether the tiles cover not much more than the output, beyond some `spare` elements.
fn overhang_little(axes: &[TileAxis], spare: u128) -> bool {
    let covered = count(axes.iter().map(|axis| axis.tiles * axis.side));
    covered <= MOST_OVERHANG * count(axes.iter().map(|axis| axis.extent)) + spare
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        Device, Result, Tensor, ViewOp,
        layout::tests::{slice, take},
    };

    #[test]
    fn the_example() -> Result<()> {
        let dense = Tensor::from_ndarray(ndarray::Array2::<f32>::zeros((1024, 1024)))?;
        let csr = Tensor::from_csr([1024; 2], vec![0; 1025], vec![0; 0], vec![0.0_f32; 0])?;
        let kernel = |tensor: &Tensor, op: ViewOp| -> Result<Kernel> {
            Ok(tensor.view(&op)?.values(&Device::Cpu)?.job(super::super::Route::Stored).kernel())
        };
        assert!(matches!(kernel(&dense, slice("::-1"))?, Kernel::Gather));
        assert!(matches!(kernel(&dense, ViewOp::Permute(vec![1, 0]))?, Kernel::Transpose(_)));
        assert!(matches!(kernel(&csr, slice(":"))?, Kernel::Scatter(_)));
        assert!(matches!(kernel(&csr, take(1, &[9, 2, 5]))?, Kernel::Gather));
        Ok(())
    }
}
