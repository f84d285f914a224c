//! The choice of a kernel for one launch, from the structure of its layouts.

use super::tiling::{
    KEY, Term, TileAxis, TileSource, alignment, choose_takes, join_rows, size, tile_axes,
    tile_terms,
};
use crate::layout::{Layout, Stage, count, extents, row_major};
use crate::plan::{Gather, Layer, Mirror};

/// Indices inside a launch stay below this, which leaves tiles room to overhang in 31 bits.
pub(crate) const LAUNCH_LIMIT: u64 = 1 << 30;

/// A memory line of a GPU.
const LINE_BITS: u64 = 1024;

/// What one launch must do, in elements of at most 32 bits.
#[derive(Clone)]
pub(crate) struct Job {
    /// From the output to a key and an offset in a block, for each layer; the mirror first.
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
    pub words: u64,
    /// Whether the elements go straight to the output, over its fill.
    pub overwrites: bool,
    pub axes: Vec<TileAxis>,
    /// Each with the length of its runs.
    pub sources: Vec<(TileSource, u64)>,
}

/// Blocks of a quantization that each lie in one tile.
pub(crate) struct Nesting {
    pub blocks: u64,
    /// From a local index to its block, and from a block to its first local index: second sums.
    pub to_block: Vec<Term>,
    pub to_corner: Vec<Term>,
}

impl Scatter {
    /// How these blocks, which start at the output's corner, lie in the tiles; `None` if one
    /// crosses a tile's edge, or if a tile has no room for their scales.
    pub fn nesting(&self, block: &[u64]) -> Option<Nesting> {
        let (mut to_block, mut to_corner, mut blocks, mut local) = (Vec::new(), Vec::new(), 1, 1);
        for (axis, &block) in self.axes.iter().zip(block.iter().rev()) {
            let block = if block >= axis.extent && axis.tiles == 1 { axis.take } else { block };
            if !axis.take.is_multiple_of(block) || !axis.offset.is_multiple_of(block) {
                return None;
            }
            let along = axis.take / block;
            to_block.extend([
                Term { extent: block, adds: [0, 0] },
                Term { extent: along, adds: [0, blocks as i64] },
            ]);
            to_corner.push(Term { extent: along, adds: [0, (local * block) as i64] });
            (blocks, local) = (blocks * along, local * axis.take);
        }
        [&mut to_block, &mut to_corner]
            .into_iter()
            .for_each(|terms| terms.retain(|term| term.extent > 1));
        (blocks <= self.words.max(1024) && self.words + blocks <= super::TILE_WORDS)
            .then_some(Nesting { blocks, to_block, to_corner })
    }
}

pub(crate) struct Transpose {
    pub axes: Vec<TileAxis>,
    pub tiles: Vec<Term>,
    pub start: i64,
    pub stride: i64,
    pub flipped: bool,
    pub column_words: u64,
    pub row_words: u64,
}

impl Layout {
    /// Maps to a key among the blocks and an offset in a block, within `region` of the storage.
    /// An element of several `words` becomes an innermost axis.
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
        axes.all(|axis| axis.uncut() <= LAUNCH_LIMIT.into()) && self.lists().next().is_none()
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

    /// The job for a view that fits one launch, into a contiguous output.
    pub fn job(&self, tile_words: u64) -> Job {
        let address =
            |layout: &Layout| layout.addressed(&layout.bounds(), self.storage.tail, self.words());
        Job {
            layers: self.layers().iter().map(|layer| address(layer.layout)).collect(),
            sparse: self.storage.is_sparse(),
            tests_triangle: self.tests_triangle(),
            scaled: self.dequantizes,
            stored: None,
            bits: self.dtype().bits().min(32) as u64,
            pitch: None,
            tile_words,
        }
    }
}

impl Job {
    pub fn kernel(&self) -> Kernel {
        let layers = match &self.layers[..] {
            [only] => vec![only.clone().coalesced(self.pitch.is_some())],
            layers => layers.to_vec(),
        };
        let stages: Option<Vec<&Stage>> = layers.iter().map(Layout::single_stage).collect();
        let Some(stages) = stages.filter(|_| !self.tests_triangle) else { return Kernel::Gather };
        if !self.sparse {
            if self.scaled || self.has_long_runs(stages[0]) {
                return Kernel::Gather;
            }
            if let Some(transpose) = self.transpose(stages[0]) {
                return Kernel::Transpose(transpose);
            }
        }
        let few =
            self.stored.is_some_and(|stored| u128::from(stored) * 50 <= count(stages[0].shape()));
        let direct = (few && self.bits == 32 && !self.scaled)
            .then(|| self.scatter_in(self.tile_words, &stages, None, 256));
        let direct = direct.flatten().filter(|tiles| self.keeps_lines_whole(tiles));
        let mut scatter = match direct {
            Some(tiles) => Some(Scatter { overwrites: true, ..tiles }),
            None => self.scatter(&stages, None).filter(|_| self.sparse || self.bits == 32),
        };
        scatter.iter_mut().for_each(|scatter| join_rows(&mut scatter.axes));
        scatter.map_or(Kernel::Gather, Kernel::Scatter)
    }

    fn has_long_runs(&self, stage: &Stage) -> bool {
        let inner = stage.digits().last();
        inner.is_none_or(|digit| digit.stride.abs() <= 1 && digit.extent * self.bits > 128)
    }

    fn output_strides(&self, stage: &Stage) -> Vec<u64> {
        let mut shape = stage.shape();
        shape.last_mut().into_iter().zip(self.pitch).for_each(|(row, pitch)| *row = pitch);
        row_major(&shape)
    }

    /// Tiles for these stages, whose runs cross no multiple of `boundary` along the last axis.
    /// Small tiles hide latency best, unless they need many segments or cut many memory lines.
    pub fn scatter(&self, stages: &[&Stage], boundary: Option<u64>) -> Option<Scatter> {
        let small = self
            .scatter_in(self.tile_words / 4, stages, boundary, 512)
            .filter(|tiles| self.keeps_lines_whole(tiles));
        small.or_else(|| self.scatter_in(self.tile_words, stages, boundary, 256))
    }

    /// Whether the tiles write few memory lines in part.
    fn keeps_lines_whole(&self, tiles: &Scatter) -> bool {
        let mut rows = tiles.axes.clone();
        join_rows(&mut rows);
        rows[0].take * self.bits > 2 * LINE_BITS || alignment(&rows, 0, self.bits) >= LINE_BITS
    }

    /// Tiles of `words`, if each segment has at least `segment_bits` of the output.
    fn scatter_in(
        &self,
        words: u64,
        stages: &[&Stage],
        boundary: Option<u64>,
        segment_bits: u64,
    ) -> Option<Scatter> {
        let capacity = words * 32 / self.bits;
        let row = (1 << (capacity.ilog2() / 2)).max(LINE_BITS / self.bits);
        let takes = choose_takes(stages, row, capacity);
        let axes = tile_axes(stages[0], &takes, &self.output_strides(stages[0]));
        let volume = count(axes.iter().map(|axis| axis.tiles * axis.take));
        let cut = |stage: &&Stage| {
            stage.axes.iter().map(|axis| (axis.offset, axis.uncut())).collect::<Vec<_>>()
        };
        if volume > 4 * count(stages[0].shape()) + 16 * u128::from(capacity)
            || stages.iter().any(|stage| cut(stage) != cut(&stages[0]))
        {
            return None;
        }
        let within = boundary.map_or(0, |boundary| boundary | axes[0].take | axes[0].offset);
        // A digit without small factors can leave a tile with next to nothing.
        if 16 * count(&takes) < count(stages[0].shape()).min(capacity.into()) {
            return None;
        }
        let source = |stage: &&Stage| {
            let mut source = TileSource::new(stage, &takes)?;
            let run = source.take_runs(if self.bits < 8 { 8 } else { 4 }, within);
            // The table of segments must stay small beside the output.
            let segments = size(&source.segments);
            (segments <= 4
                || u128::from(segments * segment_bits) <= count(&takes) * u128::from(self.bits))
            .then_some((source, run))
        };
        Some(Scatter {
            words,
            overwrites: false,
            axes,
            sources: stages.iter().map(source).collect::<Option<_>>()?,
        })
    }

    fn transpose(&self, stage: &Stage) -> Option<Transpose> {
        let last = stage.axes.len() - 1;
        let lone = |axis: usize| {
            stage.axes[axis].digits.first().filter(|_| stage.axes[axis].digits.len() == 1)
        };
        let down =
            (0..last).rfind(|&axis| lone(axis).is_some_and(|digit| digit.stride.abs() == 1))?;
        let (flipped, stride) = (lone(down)?.stride < 0, lone(last)?.stride);
        let side = 32 / self.bits;
        let row_words = (1 << ((self.tile_words / side).ilog2() / 2)).max(8);

        let mut takes = vec![1; last + 1];
        (takes[down], takes[last]) = (self.tile_words / row_words, row_words * side);
        let axes = tile_axes(stage, &takes, &self.output_strides(stage));
        let volume = count(axes.iter().map(|axis| axis.tiles * axis.take));
        let start = stage.base[1] - if flipped { takes[down] as i64 - 1 } else { 0 };
        let tiles = tile_terms(stage, &takes)?;
        (takes[down] >= side && volume <= 4 * count(stage.shape()) + 4 * count(&takes)).then_some(
            Transpose {
                axes,
                tiles,
                start,
                stride,
                flipped,
                column_words: takes[down] / side,
                row_words,
            },
        )
    }
}
