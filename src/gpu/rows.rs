//! Rows by index from a tensor that is resident on the device, such as a minibatch.
//!
//! The upload has cut the tensor into windows of whole rows, each with its own buffers. The host deals
//! the list among them. With windows of 100 rows, the list `[130, 7, 101]` gives the first window the
//! pair `(7, 1)`, and the second `(30, 0)` and `(1, 2)`: a row of the window, and its place in the
//! result. Those pairs are all that goes to the device.

use std::{ops::Range, sync::OnceLock};

use binsparse_kernels::rows::copy_rows;

use super::{
    Gpu, GpuTensor, Resident,
    arguments::{buffer, cube, cubes, output, tile_count},
    array::{DeviceArray, padded},
    choice::{Kernel, LAUNCH_LIMIT, Scatter, TileDigit, TileSource},
    input::{ALIGNMENT_BITS, BlockKeys},
    launch::{Launch, Placement, range_table, table_bytes},
    upload::Inputs,
};
use crate::{
    DType, Error, Integer, Result, ViewOp,
    layout::{IndexList, Step, count},
};

/// The rows of one launch. Their list then stays within what a launch can bind.
const MOST_ROWS: u64 = 1 << 20;

/// A row of a window, and its place in the result.
pub(super) type Pair = [u32; 2];

/// Rows on the device in the form of CSR. See [`Resident::take_sparse`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GpuCsr {
    /// Where each row starts, and where the last one ends, as `int32`.
    pub pointers: GpuTensor,
    /// The column of each entry, as `int32`.
    pub indices: GpuTensor,
    /// The value of each entry.
    pub values: GpuTensor,
}

/// Whole rows that one launch reads.
pub(super) struct RowWindow {
    rows: Range<u64>,
    inputs: Inputs,
    /// A scatter whose tiles are one row high, if the layout suits that.
    tiles: Option<Launch>,
    /// Each row's first entry and the one after its last, once a sparse result has needed them.
    bounds: OnceLock<Vec<[u32; 2]>>,
}

impl RowWindow {
    /// The window of a `launch` that starts at row `first` of `shape`, unless it cuts a row.
    pub fn new(gpu: &Gpu, launch: &Launch, first: u64, shape: &[u64]) -> Option<Self> {
        let (inputs, own) = (launch.inputs.clone(), launch.inputs.layers[0].layout.shape());
        own[1..].starts_with(shape.get(1..)?).then_some(())?;
        let job = inputs.job(gpu, launch.placement);
        // The table of rows that are only a few bytes long is larger than the rows themselves.
        let has_room = |plan: &Scatter| {
            let tiles = tile_count(&plan.axes);
            plan.sources.iter().all(|(source, _)| tiles * table_bytes(source) <= gpu.limit)
        };
        let tiles = job.row_tiles().filter(|plan| shape.len() > 1 && has_room(plan)).map(|tiles| {
            Launch::of(gpu, Kernel::Scatter(tiles), inputs.clone(), launch.placement, job.bits)
        });
        Some(Self { rows: first..first + own[0], inputs, tiles, bounds: OnceLock::new() })
    }

    pub fn end(&self) -> u64 {
        self.rows.end
    }

    /// The keys, if each is one entry's row-major position in a matrix whose other elements are 0.
    fn positions(&self, columns: u64) -> Option<&BlockKeys> {
        let (Inputs { layers, formula, fill, dtype, .. }, rows) =
            (&self.inputs, self.rows.end - self.rows.start);
        let [input] = &layers[..] else { return None };
        let only_casts = formula.as_ref().is_none_or(|it| it.operands.operands().count() == 0);
        input.positions(&[rows, columns], dtype.words()).filter(|_| only_casts && *fill == 0)
    }

    fn bounds(&self, gpu: &Gpu, keys: &BlockKeys, columns: u64) -> Result<&[[u32; 2]]> {
        if let Some(bounds) = self.bounds.get() {
            return Ok(bounds);
        }
        let rows = self.rows.end - self.rows.start;
        let at_once = gpu.limit / size_of::<[u32; 2]>() as u64;
        let mut bounds = crate::system::memory::zeroed(rows, "the bounds of the rows")?;
        for (part, first) in
            bounds.chunks_mut(at_once as usize).zip((0..).step_by(at_once as usize))
        {
            let extent = part.len() as u64;
            let tiles = vec![TileDigit { extent, adds: [columns as i64, 0] }];
            let first = [first * columns as i64, 0, 0];
            let source = TileSource { tiles, first, span: columns, ..TileSource::default() };
            let table = gpu.download(&range_table(gpu, keys, &source, extent))?;
            let part: &mut [u8] = bytemuck::cast_slice_mut(part);
            part.copy_from_slice(&table[..part.len()]);
        }
        Ok(self.bounds.get_or_init(|| bounds))
    }
}

/// The pairs of each window that has any, by the window's number.
fn deal(windows: &[RowWindow], rows: &[u64]) -> Vec<(usize, Vec<Pair>)> {
    deal_by(&Vec::from_iter(windows.iter().map(|window| window.rows.start)), rows)
}

fn deal_by(starts: &[u64], rows: &[u64]) -> Vec<(usize, Vec<Pair>)> {
    let likely = 2 * rows.len() / starts.len().max(1);
    let mut shares = Vec::from_iter(starts.iter().map(|_| Vec::with_capacity(likely)));
    for (&row, place) in rows.iter().zip(0..) {
        let window = starts.partition_point(|&start| start <= row) - 1;
        shares[window].push([(row - starts[window]) as u32, place]);
    }
    shares.into_iter().enumerate().filter(|(_, pairs)| !pairs.is_empty()).collect()
}

impl Resident {
    fn checked_rows(&self, rows: impl IntoIterator<Item: Integer>) -> Result<(Step, IndexList)> {
        let indices = rows.into_iter().map(Integer::to_i64).collect();
        let step = Step::check(&ViewOp::Take { axis: 0, indices }, self.shape())?;
        if step.shape_after(self.shape())[0] > LAUNCH_LIMIT {
            return Err(Error::too_large("a list of over 2^30 rows is too long; take fewer"));
        }
        let Step::Take(_, list) = &step else { unreachable!("a take stays one") };
        Ok((step.clone(), list.clone()))
    }

    /// These rows, made dense in a new buffer. They may be in any order and repeat, and negative
    /// ones count from the end. Only their list is sent to the device.
    pub fn take(&self, rows: impl IntoIterator<Item: Integer>) -> Result<GpuTensor> {
        let (step, list) = self.checked_rows(rows)?;
        self.gpu.together(|| {
            let Some((windows, formula)) = self.row_windows() else {
                return self.materialize()?.then(&step)?.contiguous();
            };
            let mut dense = self.gpu.one_buffer(self.dtype, &step.shape_after(self.shape()))?;
            if count(dense.shape()) > 0 {
                dense = write_rows(dense, windows, list.indices())?;
            }
            dense.shards[0].formula = formula.map(|all| all.map(|_, array| array.then(&step)));
            dense.finished()
        })
    }

    /// These rows of a matrix that is stored by rows, as CSR, COO and DCSR are, and still sparse.
    pub fn take_sparse(&self, rows: impl IntoIterator<Item: Integer>) -> Result<GpuCsr> {
        let (_, list) = self.checked_rows(rows)?;
        let refusal = || {
            Error::request(
                "only a matrix of single entries that is stored by rows, with no fill and no \
                 scales, gives sparse rows on the device; convert it to CSR before the upload",
            )
        };
        self.gpu.together(|| match (self.shape(), self.row_windows()) {
            (&[_, columns], Some((windows, None))) => {
                let keys = windows.iter().map(|window| window.positions(columns));
                let keys: Vec<_> = keys.collect::<Option<_>>().ok_or_else(refusal)?;
                self.copy_rows(windows, &keys, list.indices())
            }
            _ => Err(refusal()),
        })
    }

    fn copy_rows(
        &self,
        windows: &[RowWindow],
        keys: &[&BlockKeys],
        rows: &[u64],
    ) -> Result<GpuCsr> {
        let (gpu, columns) = (&self.gpu, self.shape()[1]);
        let shares = deal(windows, if columns == 0 { &[] } else { rows });
        let (mut pointers, mut firsts) = (vec![0_u64; rows.len() + 1], vec![0; rows.len()]);
        for &(window, ref pairs) in &shares {
            let bounds = windows[window].bounds(gpu, keys[window], columns)?;
            for &[row, place] in pairs {
                let [first, end] = bounds[row as usize];
                firsts[place as usize] = first;
                pointers[place as usize + 1] = (end - first).into();
            }
        }
        (0..rows.len()).for_each(|place| pointers[place + 1] += pointers[place]);
        let (entries, parts) = (pointers[rows.len()], self.dtype.words());
        if entries * parts > LAUNCH_LIMIT {
            return Err(Error::too_large(format!(
                "{entries} entries are too many; take fewer rows"
            )));
        }
        let pointers = Vec::from_iter(pointers.iter().map(|&pointer| pointer as u32));

        // A cast that the kernels make has left the values as they were stored.
        let cast = windows.first().and_then(|window| window.inputs.formula.as_ref());
        let stored = cast.map_or(self.dtype, |cast| cast.codes);
        let indices = gpu.one_buffer(DType::I32, &[entries])?;
        let values = gpu.one_buffer(stored, &[entries])?;
        for &(window, ref pairs) in &shares {
            let one = |&[row, place]: &Pair| {
                let [start, end] = [0, 1].map(|next| pointers[place as usize + next]);
                [firsts[place as usize], start, end - start, row * columns as u32]
            };
            let moves = gpu.send(&Vec::from_iter(pairs.iter().map(one)));
            let input = &windows[window].inputs.layers[0];
            // SAFETY: each move lies within the keys, and within the entries of the result.
            unsafe {
                copy_rows::launch_unchecked(
                    gpu.client(),
                    cubes(pairs.len() as u64),
                    cube(),
                    buffer(&keys[window].handle, 1),
                    buffer(&input.data, 1),
                    buffer(&moves, 4),
                    pairs.len() as u32,
                    buffer(indices.shards[0].handle(), 1),
                    output(values.shards[0].handle(), 1),
                    input.bits,
                    parts as u32,
                );
            }
        }
        let array = DeviceArray::rows(gpu.send(&pointers), DType::I32, &[pointers.len() as u64]);
        // The rest of a last word of packed values was never written.
        let values = values.slice([..])?;
        let values = if cast.is_some() { values.dequantize(self.dtype)? } else { values };
        gpu.wait([&array.handle, indices.shards[0].handle(), values.shards[0].handle()])?;
        Ok(GpuCsr { pointers: GpuTensor::single(gpu, array, None), indices, values })
    }
}

/// Queues the launches that fill `dense`, and gives the result.
fn write_rows(mut dense: GpuTensor, windows: &[RowWindow], rows: &[u64]) -> Result<GpuTensor> {
    let (gpu, shape, dtype) = (dense.gpu.clone(), dense.shape.clone(), dense.element_type());
    let (padded, buffer) = (padded(&shape, dtype), dense.shards[0].handle().clone());
    let at_row = |row| {
        let corner = [&[row][..], &vec![0; shape.len() - 1]].concat();
        Placement::new(&corner, &shape, &padded, dtype.words())
    };
    let row_size = count(&padded[1..]) as u64 * dtype.words();
    let at_once = (LAUNCH_LIMIT / row_size).clamp(1, MOST_ROWS) as usize;
    let faults = windows[0].inputs.formula.as_ref().map(|_| dense.faults());

    if windows.iter().all(|window| window.tiles.is_some()) {
        for (rows, first) in rows.chunks(at_once).zip((0..).step_by(at_once)) {
            // One copy takes the pairs of all windows, each from where a kernel's buffer can start.
            let (mut all, mut shares) = (Vec::<Pair>::new(), Vec::new());
            for (window, pairs) in deal(windows, rows) {
                let tiles = windows[window].tiles.as_ref().expect("all have tiles");
                let start = all.len().next_multiple_of(ALIGNMENT_BITS as usize / 64);
                all.resize(start, [0; 2]);
                all.extend(pairs.iter().map(|&[row, place]| [tiles.first_row() + row, place]));
                shares.push((tiles, start as u64, pairs.len() as u64));
            }
            let list = gpu.send(&all);
            for (tiles, start, pairs) in shares {
                let own = list.clone().offset_start(8 * start);
                let own = own.offset_end(8 * (all.len() as u64 - start - pairs));
                tiles.run_rows(&gpu, (&own, pairs), at_row(first), &buffer, faults.as_ref());
            }
        }
        return Ok(dense);
    }

    // The gather kernel writes neighbouring rows. So each window's rows go together at first, and a
    // second pass puts them in order.
    let (mut order, mut written) = (vec![0; rows.len()], 0);
    for (window, pairs) in deal(windows, rows) {
        for pairs in pairs.chunks(at_once) {
            let list = IndexList::new(pairs.iter().map(|&[row, _]| row.into()).collect());
            let inputs = windows[window].inputs.then(&Step::Take(0, list));
            Launch::new(&gpu, inputs, at_row(written)).run(&gpu, &buffer, faults.as_ref());
            for &[_, place] in pairs {
                (order[place as usize], written) = (written, written + 1);
            }
        }
    }
    if order.is_sorted() { Ok(dense) } else { dense.take(0, order)?.copy() }
}

impl Gpu {
    fn one_buffer(&self, dtype: DType, shape: &[u64]) -> Result<GpuTensor> {
        match &self.shards(shape, dtype, dtype.lane().bits())?[..] {
            only @ [_] => GpuTensor::allocate(self, dtype, shape, only),
            _ => Err(Error::too_large("the rows do not fit in one buffer; take fewer at a time")),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_example() {
        let shares = super::deal_by(&[0, 100, 200], &[130, 7, 101]);
        assert_eq!(shares, [(0, vec![[7, 1]]), (1, vec![[30, 0], [1, 2]])]);
    }
}
