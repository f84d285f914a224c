//! A view of a storage, with all that happens to its values: what the executors run.

use std::{ops::Range, sync::Arc};

use crate::{
    Buffer, DType, Error, Result,
    layout::{Layout, Preimages, Region, Step, bands, corner, count, extents, split_at, whole},
    storage::{Batch, Storage},
};

/// For work whose result is not dense, and so sets no bound of its own.
pub(super) const MOST_WINDOWS: u64 = 1 << 17;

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

/// The stored entries, or their mirrors.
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
        Self { dequantizes: storage.scales.is_some(), storage, layout, mirror, casts: Vec::new() }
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

    /// The same view of a dense storage in the shape that suits it. After a reshape, the box around a
    /// few columns of the view could otherwise be the whole storage.
    pub fn tightened(self) -> Self {
        let storage = &self.storage;
        if storage.is_sparse()
            || storage.scales.is_some()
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

    /// Whether stored blocks have padding in the other triangle, so that each element needs a test.
    pub fn tests_triangle(&self) -> bool {
        let matrix = self.storage.structure.as_ref().map(|(_, matrix)| matrix);
        matrix.is_some_and(|matrix| {
            !self.storage.is_sparse()
                || count(&self.storage.shape[self.storage.tail..]) > 1
                || matrix.repeats() > 1
        })
    }

    /// A layout to one number that is negative just in the mirrored triangle.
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

    /// Visits windows in which following stored elements forward costs no more than the output does.
    /// They are never more than the elements; more than `limit` are an error.
    pub fn for_each_invertible(
        &self,
        limit: u64,
        mut visit: impl FnMut(Window) -> Result<()>,
    ) -> Result<()> {
        let mut left = limit;
        split_at(&self.shape(), &mut |region| {
            let gather = self.window(region);
            let most = gather.count().saturating_mul(4).max(64);
            if let Some(layer) = gather.layers().iter().find(|layer| layer.layout.repeats() > most)
            {
                return Ok(Some(layer.layout.seam()));
            }
            left = left.checked_sub(1).ok_or_else(|| {
                let message = format!("the view cuts repeated values into over {limit} pieces");
                Error::too_large(message + "; slice it, or load it dense")
            })?;
            visit(Window { corner: corner(region), gather }).map(|()| None)
        })
    }

    /// Whether bands of `most` elements each read only their own share of the stored arrays.
    pub fn follows_stored_order(&self, most: u64) -> bool {
        let scanned = |layout: &Layout| {
            let bounds = extents(&layout.bounds());
            let outer = bounds.iter().position(|&extent| extent > 1);
            outer.map_or(1, |dim| {
                count(&self.storage.shape[dim + 1..]).saturating_mul(bounds[dim].into())
            })
        };
        let band: Region =
            bands(&self.shape(), most, &[]).next().unwrap_or_else(|| whole(&self.shape()));
        let share = self.count() / count(extents(&band)).max(1);
        self.layers().iter().all(|layer| {
            scanned(&layer.layout.window(&band)) / 4 <= scanned(layer.layout) / share.max(1)
        })
    }

    /// Visits the stored elements of the view and their mirrors, in parallel. Each call gets their
    /// coordinates, and values of [`Self::dtype`] that their `sources` index. The results are in
    /// stored order, mirrors first.
    pub fn entries<T: Send>(
        &self,
        visit: impl Fn(Preimages, &Buffer) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        self.entries_with(|layer, batch| layer.values(batch), visit)
    }

    /// About how many entries a broadcast makes of the stored elements; 0 if nothing repeats.
    pub fn repeated(&self) -> Result<u128> {
        let mut total = 0_u128;
        self.for_each_invertible(MOST_WINDOWS, |Window { gather, .. }| {
            for layer in gather.layers().iter().filter(|layer| layer.layout.repeats() > 1) {
                let stored: u128 = layer.walk(|batch| Ok(batch.elements() as u128))?.iter().sum();
                let most = stored.saturating_mul(layer.layout.repeats()).min(gather.count());
                total = total.saturating_add(most);
            }
            Ok(())
        })?;
        Ok(total)
    }

    /// Like [`entries`](Self::entries), with what `read` gives for each element as its value.
    pub fn entries_with<T: Send>(
        &self,
        read: impl Fn(&Layer, &Batch) -> Result<Buffer> + Sync,
        visit: impl Fn(Preimages, &Buffer) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let mut all = Vec::new();
        self.for_each_invertible(MOST_WINDOWS, |Window { corner, gather }| {
            for layer in gather.layers() {
                let batches = layer.walk(|batch| {
                    let (values, mut results) = (read(&layer, &batch)?, Vec::new());
                    layer.locate(&batch, 0..batch.elements(), &mut |mut found| {
                        for (column, &start) in
                            found.columns.iter_mut().zip(&corner).filter(|(_, start)| **start > 0)
                        {
                            column.iter_mut().for_each(|x| *x += start);
                        }
                        results.push(visit(found, &values));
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
    pub fn walk<T: Send>(&self, visit: impl Fn(Batch) -> Result<T> + Sync) -> Result<Vec<T>> {
        match self.layout.is_empty() {
            true => Ok(Vec::new()),
            false => self.gather.storage.walk(&self.layout.bounds(), visit),
        }
    }

    /// Finds where these elements of the batch appear in the view, for as long as `visit` returns true.
    pub fn locate(
        &self,
        batch: &Batch,
        mut elements: impl Iterator<Item = usize>,
        visit: &mut dyn FnMut(Preimages) -> bool,
    ) {
        const PIECE: usize = 1 << 14;
        let structure = self.gather.storage.structure.as_ref().map(|(structure, _)| structure);
        let triangle = self.gather.mirror.as_ref().zip(structure);
        let triangle = triangle.filter(|_| self.mirrored || self.gather.tests_triangle());
        loop {
            let piece: Vec<usize> = elements.by_ref().take(PIECE).collect();
            let more = !piece.is_empty()
                && self.layout.preimages(
                    Preimages::of_blocks(&batch.columns, &batch.tail, piece),
                    &mut |mut found| {
                        if let Some((mirror, structure)) = triangle {
                            let matrix =
                                mirror.matrix.images(found.columns.clone(), found.sources.len());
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
