//! A picture of what a tensor stores.

use std::{
    collections::HashSet,
    hash::{BuildHasher, RandomState},
    io::BufWriter,
    ops::Range,
    path::Path,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use crate::{
    Descriptor, Device, Error, Result, Tensor,
    format::bits,
    io::{fault::at, replace_file},
    layout::{Columns, Layout, Step, count, extents},
    plan::Gather,
};

/// The most cells along a side. Past it, a cell stands for several rows or columns.
const MOST_CELLS: usize = 1024;
const MOST_PIXELS_PER_CELL: usize = 32;
const LEAST_SIDE: usize = 24;
/// More entries than this, which only a broadcast gives, would take hours.
const MOST_REPEATED: u128 = 1 << 36;

type Colour = [u8; 3];
const EMPTY: Colour = [255, 255, 255];
const VALUE: Colour = [23, 63, 135];
const MIRROR: Colour = [0, 133, 119];
const STORED_FILL: Colour = [200, 219, 243];
const PADDING: Colour = [253, 236, 214];
const STORED_PADDING: Colour = [243, 171, 100];
const BLOCK_EDGE: Colour = [15, 15, 15];
const GRID: Colour = [215, 215, 215];
const FRAME: Colour = [110, 110, 110];

impl Tensor {
    /// Draws the stored pattern of the view as a PNG, with the last axis across and all others down.
    ///
    /// Values are dark blue, their mirrors green, stored elements that equal the fill light blue,
    /// and padding orange. Blocks have lines around them where there is room. Past 1024 rows or
    /// columns a cell stands for several, and is darker the more values they hold.
    pub fn spy(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        // A slip must not turn a tensor's file into a picture.
        if path.exists() && !path.extension().is_some_and(|end| end.eq_ignore_ascii_case("png")) {
            return Err(Error::request(format!(
                "{path:?} exists, and is not named .png, so it is not replaced"
            )));
        }
        let gather = self.values(&Device::Cpu)?;
        let padded = Padded::of(&self.settled(&Device::Cpu)?);
        let (width, pixels) = Cells::count(&gather, &padded)?.draw();
        replace_file(path, |file| {
            let height = pixels.len() / width;
            let mut encoder = png::Encoder::new(BufWriter::new(file), width as u32, height as u32);
            encoder.set_color(png::ColorType::Rgb);
            let written = encoder.write_header().and_then(|mut writer| {
                writer.write_image_data(pixels.as_flattened())?;
                writer.finish()
            });
            written.map_err(|error| at(path)(error.into()))
        })
    }
}

/// A view with the padding that borders on it.
struct Padded {
    /// To stored coordinates.
    layout: Layout,
    /// The part that is the view.
    shown: Vec<Range<u64>>,
    /// The stored dimensions that tell blocks apart, if there are blocks.
    block_dims: Option<usize>,
}

impl Padded {
    fn of(tensor: &Tensor) -> Self {
        let descriptor = tensor.descriptor();
        let (stored, tail) = (&descriptor.storage_shape, descriptor.tail_start());
        let uncut = Descriptor { slice: None, ..descriptor.clone() };
        let mut padded = Self {
            layout: Layout::identity(stored).described_by(&uncut),
            shown: descriptor.padded_axes().into_iter().map(|(_, shown)| shown).collect(),
            block_dims: (tail > 0 && count(&stored[tail..]) > 1).then_some(tail),
        };
        tensor.steps.iter().for_each(|step| padded.apply(step));
        // Padding may be vast, and must not crowd out the tensor.
        padded.trim(|_, shown| [(shown.end - shown.start).max(32); 2]);
        padded
    }

    fn apply(&mut self, step: &Step) {
        let shape = self.layout.shape();
        match step {
            Step::Permute(order) => {
                self.shown = order.iter().map(|&k| self.shown[k].clone()).collect()
            }
            Step::Flip(axes) => {
                for &k in axes {
                    self.shown[k] = shape[k] - self.shown[k].end..shape[k] - self.shown[k].start;
                }
            }
            Step::Slice(region) => {
                let old = extents(&self.shown);
                for (shown, cut) in self.shown.iter_mut().zip(region) {
                    *shown = shown.start + cut.start..shown.start + cut.end;
                }
                let borders = |k: usize| [region[k].start == 0, region[k].end == old[k]];
                return self.trim(|k, _| borders(k).map(|kept| if kept { u64::MAX } else { 0 }));
            }
            Step::Reshape(new) | Step::Expand(new) => {
                self.trim(|_, _| [0; 2]);
                self.shown = new.iter().map(|&extent| 0..extent).collect();
            }
        }
        self.layout = self.layout.clone().then(step);
    }

    /// Keeps so much padding before and after the view, along each axis.
    fn trim(&mut self, most: impl Fn(usize, &Range<u64>) -> [u64; 2]) {
        let trim = |(axis, (shown, extent)): (usize, (&mut Range<u64>, u64))| {
            let [before, after] = most(axis, shown);
            let kept =
                shown.start.saturating_sub(before)..shown.end.saturating_add(after).min(extent);
            *shown = shown.start - kept.start..shown.end - kept.start;
            kept
        };
        let axes = self.shown.iter_mut().zip(self.layout.shape()).enumerate();
        self.layout = self.layout.window(&axes.map(trim).collect::<Vec<_>>());
    }
}

/// The rows or the columns of the picture. Places are floats, since rows have no bound.
struct Side {
    axes: Range<usize>,
    places: f64,
    cells: usize,
}

impl Side {
    fn new(axes: Range<usize>, shape: &[u64]) -> Self {
        let places = shape[axes.clone()].iter().map(|&extent| extent as f64).product::<f64>();
        // A lone entry among millions of rows still gets more than one pixel.
        let cells =
            if places > MOST_CELLS as f64 { MOST_CELLS / 2 } else { (places as usize).max(1) };
        Self { axes, places, cells }
    }

    fn cell(&self, shape: &[u64], coordinate: impl Fn(usize) -> u64) -> usize {
        let place =
            self.axes.clone().fold(0.0, |outer, k| outer * shape[k] as f64 + coordinate(k) as f64);
        ((place * self.cells as f64 / self.places) as usize).min(self.cells - 1)
    }

    /// The first coordinates of a cell.
    fn corner(&self, shape: &[u64], cell: usize) -> Vec<u64> {
        let mut rest = (cell as f64 * self.places / self.cells as f64).ceil();
        let mut corner = shape[self.axes.clone()].to_vec();
        for extent in corner.iter_mut().rev() {
            let radix = *extent as f64;
            (*extent, rest) = (((rest % radix) as u64).min(*extent - 1), (rest / radix).floor());
        }
        corner
    }
}

#[derive(Clone, Copy, Default)]
struct Cell {
    values: u32,
    mirrors: u32,
    fills: u32,
    is_padding: bool,
    /// Stands for the block at the cell's corner.
    block: u64,
}

struct Cells {
    /// Row-major.
    cells: Vec<Cell>,
    sides: [Side; 2],
}

impl Cells {
    fn count(gather: &Gather, padded: &Padded) -> Result<Self> {
        if gather.repeated()? > MOST_REPEATED {
            return Err(Error::too_large("the view has too many entries to draw; slice it"));
        }
        let shape = padded.layout.shape();
        let last = shape.len().saturating_sub(1);
        let [down, across] = [Side::new(0..last, &shape), Side::new(last..shape.len(), &shape)];
        let counts: Vec<[AtomicU32; 3]> =
            (0..down.cells * across.cells).map(|_| Default::default()).collect();
        let (fill, width) = (gather.fill()?, gather.dtype().bits());
        let triangle = gather.storage.structure.as_ref().zip(gather.mirror.as_ref());
        gather.entries(|found, values| {
            let len = found.sources.len();
            let triangle = triangle.map(|((structure, _), mirror)| {
                (structure, mirror.matrix.images(found.columns.clone(), len))
            });
            for (k, &source) in found.sources.iter().enumerate() {
                let at = |axis: usize| found.columns[axis][k] + padded.shown[axis].start;
                let kind = match &triangle {
                    _ if bits::get(values, width, source) == fill => 2,
                    Some((structure, matrix)) if !structure.stores(matrix[0][k], matrix[1][k]) => 1,
                    _ => 0,
                };
                let cell = down.cell(&shape, at) * across.cells + across.cell(&shape, at);
                counts[cell][kind].fetch_add(1, Relaxed);
            }
            Ok(())
        })?;
        let cell = |counts: [AtomicU32; 3]| {
            let [values, mirrors, fills] = counts.map(AtomicU32::into_inner);
            Cell { values, mirrors, fills, ..Cell::default() }
        };
        let mut cells =
            Self { cells: counts.into_iter().map(cell).collect(), sides: [down, across] };
        if !padded.layout.is_empty() {
            cells.locate(padded, &shape);
        }
        Ok(cells)
    }

    /// Finds which cells are padding, and their blocks.
    fn locate(&mut self, padded: &Padded, shape: &[u64]) {
        let ([down, across], hasher) = (&self.sides, RandomState::new());
        let last: Columns = across
            .axes
            .clone()
            .map(|_| (0..across.cells).map(|cell| across.corner(shape, cell)[0]).collect())
            .collect();
        for (row, cells) in self.cells.chunks_mut(across.cells).enumerate() {
            let leading = down.corner(shape, row).into_iter().map(|x| vec![x; cells.len()]);
            let corners: Columns = leading.chain(last.clone()).collect();
            let stored = padded.layout.images(corners.clone(), cells.len());
            for (k, cell) in cells.iter_mut().enumerate() {
                cell.is_padding =
                    corners.iter().zip(&padded.shown).any(|(x, shown)| !shown.contains(&x[k]));
                let block = stored[..padded.block_dims.unwrap_or(0)].iter();
                cell.block = block.fold(0, |hash, column| hasher.hash_one((hash, column[k])));
            }
        }
    }

    /// The width of the picture, and its pixels.
    fn draw(&self) -> (usize, Vec<Colour>) {
        let [rows, columns] = self.sides.each_ref().map(|side| side.cells);
        let zoom = (MOST_CELLS / rows.max(columns)).min(MOST_PIXELS_PER_CELL);
        let [tall, wide] = [rows, columns].map(|cells| zoom.max(LEAST_SIDE.div_ceil(cells)));
        let most = self.cells.iter().map(|cell| cell.values.saturating_add(cell.mirrors)).max();
        let occupied = self.cells.iter().filter(|cell| cell.values | cell.mirrors | cell.fills > 0);
        let stored: HashSet<u64> = occupied.map(|cell| cell.block).collect();
        // Lines that come closer than a few pixels would hide the pattern.
        let has_room = |step: usize, pixels: usize| {
            let pairs = self.cells.iter().zip(self.cells.iter().skip(step));
            pairs.filter(|(a, b)| a.block != b.block).count() * 5 <= self.cells.len() * pixels
        };
        let has_blocks = self.cells.iter().any(|cell| cell.block != 0);
        let has_edges = has_room(columns, tall) && has_room(1, wide);
        let (width, height) = (columns * wide + 2, rows * tall + 2);
        let mut pixels = vec![FRAME; width * height];
        let cell_at = |y: usize, x: usize| self.cells[y / tall * columns + x / wide];
        for (y, x) in (0..height - 2).flat_map(|y| (0..width - 2).map(move |x| (y, x))) {
            let cell = cell_at(y, x);
            let before = [cell_at(y.saturating_sub(1), x), cell_at(y, x.saturating_sub(1))];
            let mut others = before.iter().filter(|other| other.block != cell.block).peekable();
            let is_stored = |cell: &Cell| has_blocks && stored.contains(&cell.block);
            let colour = match others.peek().copied() {
                Some(_) if has_edges && (is_stored(&cell) || others.any(is_stored)) => BLOCK_EDGE,
                Some(_) if has_edges => GRID,
                _ => cell.colour(most.unwrap_or(0), cell.is_padding && is_stored(&cell)),
            };
            let is_gap = zoom >= 8
                && colour != BLOCK_EDGE
                && colour != GRID
                && (y % tall == 0 || x % wide == 0);
            pixels[(y + 1) * width + x + 1] =
                if is_gap { blend(EMPTY, colour, 0.6) } else { colour };
        }
        (width, pixels)
    }
}

impl Cell {
    fn colour(&self, most: u32, in_stored_block: bool) -> Colour {
        match self.values.saturating_add(self.mirrors) {
            0 if self.fills > 0 => STORED_FILL,
            0 if self.is_padding && in_stored_block => STORED_PADDING,
            0 if self.is_padding => PADDING,
            0 => EMPTY,
            count => {
                let density = (count as f32).ln_1p() / (most as f32).ln_1p();
                blend(
                    EMPTY,
                    if self.mirrors > self.values { MIRROR } else { VALUE },
                    0.35 + 0.65 * density,
                )
            }
        }
    }
}

fn blend(from: Colour, to: Colour, share: f32) -> Colour {
    std::array::from_fn(|k| {
        (f32::from(from[k]) * (1.0 - share) + f32::from(to[k]) * share).round() as u8
    })
}
