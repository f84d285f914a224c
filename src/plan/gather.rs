//! A view of a storage, with all that happens to its values: what the CPU and the GPU run.
//!
//! Most tensors have one layout. A symmetric matrix stores one triangle and has two, which are its
//! *layers*: the stored entries where they are, and the same entries with row and column swapped. Say
//! that a 3 x 3 matrix stores 5 at `(2, 0)` and 7 at `(1, 1)`, and that the view is rows `0..2`. The
//! mirrored layer shows the 5 at `(0, 2)`, and the plain layer shows the 7 at `(1, 1)`. Each layer
//! reads only the part of the storage that it reaches.

use std::{ops::Range, sync::Arc};

use crate::{
    Buffer, DType, Error, Result,
    layout::{Layout, Points, Step, corner, count, extents, split_at},
    storage::{Batch, Selection, Storage},
    system::watch,
};

/// The windows that a view may be cut into, for work whose result is not dense. A dense result
/// bounds them by its own size.
pub(super) const MOST_WINDOWS: u64 = 1 << 17;
/// A window may try this many repeats of a stored element for each element that it has.
const REPEATS_PER_ELEMENT: u128 = 4;
/// So few repeats cost less than cutting a window does.
const FEW_REPEATS: u128 = 64;
/// The elements that are followed through a layout at once: their columns stay in the cache.
const LOCATED_AT_ONCE: usize = 1 << 14;

#[derive(Clone)]
pub(crate) struct Gather {
    pub storage: Arc<Storage>,
    pub layout: Layout,
    pub mirror: Option<Mirror>,
    /// Whether codes are multiplied by their scales, or given as they are.
    pub dequantizes: bool,
    /// The types that the values then go through.
    pub casts: Vec<DType>,
}

/// The triangle that a structure implies.
#[derive(Clone)]
pub(crate) struct Mirror {
    pub layout: Layout,
    /// From the view to the rows and columns of the matrix, which tell the triangles apart.
    pub matrix: Layout,
}

/// One way in which stored elements reach the view: as they are, or mirrored.
#[derive(Clone, Copy)]
pub(crate) struct Layer<'a> {
    pub gather: &'a Gather,
    pub layout: &'a Layout,
    pub mirrored: bool,
}

/// A box of a view.
pub(crate) struct Window {
    pub corner: Vec<u64>,
    pub gather: Gather,
}

impl Gather {
    pub fn new(storage: Arc<Storage>, layout: Layout) -> Self {
        let mirror = storage.structure.as_ref().map(|_| Mirror {
            layout: layout.clone().then(&Step::Permute(vec![1, 0])),
            matrix: Layout::identity(&layout.shape()),
        });
        Self { dequantizes: storage.formula.is_some(), storage, layout, mirror, casts: Vec::new() }
    }

    pub fn shape(&self) -> Vec<u64> {
        self.layout.shape()
    }

    pub fn count(&self) -> u128 {
        count(self.shape())
    }

    pub fn dtype(&self) -> DType {
        let uncast = if self.dequantizes { DType::F32 } else { self.storage.dtype };
        self.casts.last().copied().unwrap_or(uncast)
    }

    pub fn then(mut self, step: &Step) -> Self {
        self.layout = self.layout.then(step);
        self.mirror = (self.mirror).map(|Mirror { layout, matrix }| Mirror {
            layout: layout.then(step),
            matrix: matrix.then(step),
        });
        self
    }

    pub fn window(&self, region: &[Range<u64>]) -> Self {
        self.clone().then(&Step::Slice(region.to_vec()))
    }

    /// The first element of each block of an operand, or of another view that has no mirror.
    pub fn sampled(&self, block: &[u64]) -> Self {
        Self { layout: self.layout.sampled(block), ..self.clone() }
    }

    /// The same view of a dense storage in the shape that suits it. After a reshape, the box around a
    /// few columns of the view could otherwise be the whole storage.
    pub fn tightened(self) -> Self {
        let storage = &self.storage;
        if storage.is_sparse()
            || storage.formula.is_some()
            || self.mirror.is_some()
            || self.layout.is_empty()
        {
            return self;
        }
        let (first, shape, layout) = self.layout.positions_in(&storage.shape).nested();
        let mut storage = Storage::clone(storage);
        (storage.first, storage.shape) = (storage.first + first, shape);
        Self { storage: Arc::new(storage), layout, ..self }
    }

    pub fn cast(mut self, dtype: DType) -> Self {
        self.casts.extend((dtype != self.dtype()).then_some(dtype));
        self
    }

    /// The mirror comes first, so that the diagonal as stored covers it.
    pub fn layers(&self) -> Vec<Layer<'_>> {
        let mirror = self.mirror.iter().map(|mirror| (&mirror.layout, true));
        let layers = mirror.chain([(&self.layout, false)]);
        layers.map(|(layout, mirrored)| Layer { gather: self, layout, mirrored }).collect()
    }

    /// Whether each element must be tested for the triangle that it is in. Single entries need not
    /// be, but a block on the diagonal also stores elements of the other triangle, which mean nothing.
    pub fn tests_triangle(&self) -> bool {
        let matrix = self.storage.structure.as_ref().map(|(_, matrix)| matrix);
        matrix.is_some_and(|matrix| {
            !self.storage.is_sparse()
                || count(&self.storage.shape[self.storage.tail..]) > 1
                || matrix.repeats() > 1
        })
    }

    /// A layout to row minus column, or the reverse, so that it is negative just in the mirror.
    pub fn triangle(&self) -> Option<Layout> {
        let ((structure, _), mirror) = self.storage.structure.as_ref().zip(self.mirror.as_ref())?;
        let sign = if structure.lower { 1 } else { -1 };
        Some(mirror.matrix.linearized(&[(0, sign), (0, -sign)], 1))
    }

    /// Whether the view is the box of stored elements that it spans, in their order.
    pub fn is_whole_box(&self) -> bool {
        let fills_box = count(extents(&self.layout.bounds())) == self.count();
        self.mirror.is_none() && fills_box && self.layout.positions_in_bounds().is_contiguous()
    }

    /// Cuts the view into windows in which stored elements are cheap to follow to their places.
    ///
    /// Nearly always, the view is one window. But a small slice of a vast broadcast would try every
    /// repeat to find the few that it shows, so it is cut until each window tries few in vain. There
    /// are never more windows than elements, and more than `limit` are an error.
    pub fn for_each_invertible(
        &self,
        limit: u64,
        visit: &mut dyn FnMut(Window) -> Result<()>,
    ) -> Result<()> {
        let mut left = limit;
        split_at(&self.shape(), &mut |region| {
            watch::checkpoint()?;
            let gather = self.window(region);
            let most = gather.count().saturating_mul(REPEATS_PER_ELEMENT).max(FEW_REPEATS);
            if let Some(layer) = gather.layers().iter().find(|layer| layer.layout.repeats() > most)
            {
                return Ok(Some(layer.layout.cut_for_repeats()));
            }
            left = left.checked_sub(1).ok_or_else(|| {
                let message = format!("the view cuts repeated values into over {limit} pieces");
                Error::too_large(message + "; slice it, or load it dense")
            })?;
            visit(Window { corner: corner(region), gather }).map(|()| None)
        })
    }

    /// About how many entries the repeats of a view make of its stored elements, or 0 if it has none.
    pub fn repeated(&self) -> Result<u128> {
        let mut total = 0_u128;
        self.for_each_invertible(MOST_WINDOWS, &mut |Window { gather, .. }| {
            for layer in gather.layers().iter().filter(|layer| layer.layout.repeats() > 1) {
                let size = |batch: Batch| Ok(batch.elements() as u128);
                let stored: u128 =
                    gather.storage.walk_selection(&layer.select(), size)?.iter().sum();
                let most = stored.saturating_mul(layer.layout.repeats()).min(gather.count());
                total = total.saturating_add(most);
            }
            Ok(())
        })?;
        Ok(total)
    }

    /// Visits the stored elements of the view and their mirrors, in parallel. Each call gets their
    /// coordinates, and values of [`Self::dtype`] that their `sources` index. The results are in
    /// stored order, mirrors first.
    pub fn entries<T: Send>(
        &self,
        visit: &(dyn Fn(Points, &Buffer) -> Result<T> + Sync),
    ) -> Result<Vec<T>> {
        let mut all = Vec::new();
        self.for_each_invertible(MOST_WINDOWS, &mut |Window { corner, gather }| {
            for layer in gather.layers() {
                let selection = layer.select();
                let batches = gather.storage.walk_selection(&selection, |batch| {
                    let (values, mut results) = (layer.values(&batch)?, Vec::new());
                    layer.locate_selected(&batch, &selection, 0, &mut |mut found| {
                        for (column, &start) in
                            found.columns.iter_mut().zip(&corner).filter(|(_, start)| **start > 0)
                        {
                            column.iter_mut().for_each(|x| *x += start);
                        }
                        results.push(watch::checkpoint().and_then(|()| visit(found, &values)));
                        results.last().is_some_and(Result::is_ok)
                    });
                    results.into_iter().collect::<Result<Vec<T>>>()
                })?;
                all.extend(batches.into_iter().flatten());
            }
            Ok(())
        })?;
        Ok(all)
    }
}

impl Layer<'_> {
    /// The parts of the storage that hold what the layer shows.
    pub fn select(&self) -> Selection {
        self.gather.storage.select(self.layout)
    }

    /// Visits all blocks in the box around the layer, whether it shows them or not.
    pub fn walk<T: Send>(&self, visit: impl Fn(Batch) -> Result<T> + Sync) -> Result<Vec<T>> {
        match self.layout.is_empty() {
            true => Ok(Vec::new()),
            false => self.gather.storage.walk(&self.layout.bounds(), visit),
        }
    }

    /// [`locate`](Self::locate) for the elements of a batch of `selection` that may show. Of those
    /// that differ only in the last `whole_dims` stored dimensions, only the first is looked for.
    pub fn locate_selected(
        &self,
        batch: &Batch,
        selection: &Selection,
        whole_dims: usize,
        visit: &mut dyn FnMut(Points) -> bool,
    ) {
        match (selection.shown(batch, whole_dims), batch.run(whole_dims)) {
            (Some(shown), _) => self.locate(batch, shown.into_iter(), visit),
            (None, 1) => self.locate(batch, 0..batch.elements(), visit),
            (None, run) => self.locate(batch, (0..batch.elements()).step_by(run), visit),
        }
    }

    /// Finds where these elements of the batch appear in the view, for as long as `visit` returns true.
    pub fn locate(
        &self,
        batch: &Batch,
        mut elements: impl Iterator<Item = usize>,
        visit: &mut dyn FnMut(Points) -> bool,
    ) {
        let structure = self.gather.storage.structure.as_ref().map(|(structure, _)| structure);
        let triangle = self.gather.mirror.as_ref().zip(structure);
        let triangle = triangle.filter(|_| self.mirrored || self.gather.tests_triangle());
        loop {
            let some: Vec<usize> = elements.by_ref().take(LOCATED_AT_ONCE).collect();
            let more = !some.is_empty()
                && self.layout.locate(
                    Points::of_blocks(&batch.columns, &batch.tail, some),
                    &mut |mut found| {
                        if let Some((mirror, structure)) = triangle {
                            let matrix =
                                mirror.matrix.to_stored(found.columns.clone(), found.sources.len());
                            let pairs = matrix[0].iter().zip(&matrix[1]);
                            found.retain(
                                &pairs
                                    .map(|(&i, &j)| structure.stores(i, j) != self.mirrored)
                                    .collect::<Vec<_>>(),
                            );
                        }
                        found.sources.is_empty() || visit(found)
                    },
                );
            if !more {
                break;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::{DType, Descriptor, Device, Part, Structure, Symmetry, Tensor};

    #[test]
    fn the_example() -> crate::Result<()> {
        let mut descriptor = Descriptor::named("COO", vec![3, 3], DType::U8, 2)?;
        descriptor.structure = Some(Structure { symmetry: Symmetry::Symmetric, lower: true });
        let arrays: [(_, Part); 3] = [
            ("indices_0", vec![1_u64, 2].into()),
            ("indices_1", vec![1_u64, 0].into()),
            ("values", vec![7_u8, 5].into()),
        ];
        let matrix =
            Tensor::from_parts(descriptor, arrays.map(|(name, part)| (name.into(), part)))?;
        let entries = matrix
            .slice([..2])?
            .values(&Device::Cpu)?
            .entries(&|found, values| Ok((found.columns.concat(), values[found.sources[0]])))?;
        assert_eq!(entries, [(vec![0, 2], 5), (vec![1, 1], 7)]);
        Ok(())
    }
}
