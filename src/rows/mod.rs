//! The quick way for the commonest views of a sparse matrix: any rows, and any columns once each.
//!
//! In general each entry is followed through the layout by itself. But if each row of the view is a
//! part of one stored fibre, as in `x[[7, 2, 7], 10::2]` of CSR, BSR or COO, then only rows need following,
//! and their entries move in runs. For CSC all this holds with the axes swapped, so *row* means a
//! column there.
//!
//! | Module | Job |
//! | --- | --- |
//! | This one | Tells whether a view is such rows, and where each lies in the storage |
//! | `shown` | Tells which columns the view has |
//! | `piece` | Reads and checks a few of them, into a small CSR that stays in the cache |
//! | `dense`, `sparse` | Make a result from the pieces |
//! | `blocks`, `columns` | Make BSR from them, and the compressed transpose |

mod blocks;
mod columns;
mod dense;
mod piece;
mod shown;
mod sparse;

use std::ops::Range;

use rayon::prelude::*;
pub(crate) use sparse::Fibres;

use crate::{
    Error, Result,
    layout::{Layout, Step},
    plan::Gather,
    storage::Compressed,
    system::{parallel, watch::checkpoint},
};
use piece::Piece;
use shown::{Places, Shown};

/// The entries of a piece, unless one row has more.
const PIECE_ENTRIES: u64 = 1 << 14;
/// A read from a file may take as long as moving this many entries does.
const READ_COST: u64 = 1 << 11;
/// What a row takes in a band's lists, counted in entries.
const ROW_COST: u64 = 12;
/// Rows are read whole. If they are longer than this on average, they are left to the general way.
const LONGEST_ROWS: u64 = 1 << 20;
/// So are rows that are longer than this, if the view spans less than a sixteenth of the columns, or lists
/// so few that a search for each is quicker.
const SHORT_ROWS: u64 = 1 << 10;

/// A view that is rows of a compressed matrix.
pub(crate) struct Rows<'a> {
    gather: &'a Gather,
    source: Compressed<'a>,
    /// The view's layout, with the rows along its first axis.
    layout: Layout,
    /// Whether that is the view's second axis.
    pub is_turned: bool,
    shown: Shown,
}

/// Where a row of the view is stored.
#[derive(Clone)]
struct Row {
    /// Its fibre's blocks.
    positions: Range<u64>,
    /// Its row within each of those.
    line: u32,
    /// Its number in its band.
    place: u32,
}

/// Neighbouring rows of the view, in the order in which they are read.
pub(crate) struct Band<'a> {
    of: &'a Rows<'a>,
    rows: Vec<Row>,
}

impl Gather {
    /// The view as rows, if it is that.
    pub fn as_rows(&self) -> Option<Rows<'_>> {
        let source = self.storage.compressed()?;
        let shape = self.shape();
        (shape.len() == 2 && !shape.contains(&0) && self.count() < 1 << 62).then_some(())?;
        [false, true].into_iter().find_map(|is_turned| Rows::new(self, source, is_turned))
    }
}

impl<'a> Rows<'a> {
    fn new(gather: &'a Gather, source: Compressed<'a>, is_turned: bool) -> Option<Self> {
        let order = if is_turned { vec![1, 0] } else { vec![0, 1] };
        let layout = gather.layout.clone().then(&Step::Permute(order));
        let [rows, columns] = layout.shape()[..] else { return None };
        // The even stored dimensions are those of the rows: the fibre, and the row in a block.
        let keeps_to = |axis: usize| layout.dims_along(axis).iter().all(|dim| dim % 2 == axis);
        let broadcasts = layout
            .stages()
            .iter()
            .flat_map(|stage| stage.digits())
            .any(|d| d.stride == 0 && d.extent > 1);
        (keeps_to(0) && keeps_to(1) && !broadcasts && rows < 1 << 31).then_some(())?;

        let (row, width) = (layout.window(&[0..1, 0..columns]), source.block[1]);
        let stored_shape = &gather.storage.shape;

        // From a file, a row comes with all the others of its blocks.
        let height = if source.is_in_memory() { 1 } else { source.block[0] };
        let average = source.len() / stored_shape[0] * width * height;
        let shown = Shown::of(&row, (stored_shape.len(), width), average.saturating_mul(rows))?;
        let is_wide = match shown.places {
            Places::Spaced(_) => 16 * u64::from(shown.span) >= stored_shape[1] * width,
            Places::Listed(..) => 16 * columns >= average,
        };
        (average <= if is_wide { LONGEST_ROWS } else { SHORT_ROWS }).then_some(())?;
        Some(Self { gather, source, layout, is_turned, shown })
    }

    /// The number of rows and of columns.
    pub fn shape(&self) -> [u64; 2] {
        let shape = self.layout.shape();
        [shape[0], shape[1]]
    }

    /// Whether single entries are stored, and not blocks.
    pub fn has_entries(&self) -> bool {
        self.gather.storage.shape.len() == 2
    }

    /// Whether each row has just the indices and the values of a stored one.
    fn are_as_stored(&self) -> bool {
        self.has_entries() && self.has_all_columns() && !self.gather.layers()[0].converts()
    }

    /// Whether the view picks its rows by a list or a step.
    pub fn skips(&self) -> bool {
        let fibres = &self.layout.bounds()[0];
        self.layout.lists().next().is_some() || fibres.end - fibres.start > self.shape()[0]
    }

    /// Whether reading the rows in the view's order would jump about in a file.
    pub fn jumps(&self) -> bool {
        !self.source.is_in_memory() && self.layout.lists().any(|list| !list.indices().is_sorted())
    }

    /// These rows, whose pointers are read and checked.
    pub fn band(&self, rows: Range<u64>) -> Result<Band<'_>> {
        let len = (rows.end - rows.start) as usize;
        crate::system::memory::reserve(len as u128 * 96, "the list of rows")?;
        let stored = self.layout.to_stored(vec![rows.collect(), vec![0; len]], len);
        let positions = self.source.positions(&stored[0]).map_err(|error| self.in_full(error))?;
        let row = |(positions, place)| {
            let line = stored.get(2).map_or(0, |lines| lines[place as usize] as u32);
            Row { positions, line, place }
        };
        Ok(Band { of: self, rows: positions.into_iter().zip(0..).map(row).collect() })
    }

    /// Gives `visit` bands of about so many stored `entries`, each a multiple of `height` rows.
    pub fn for_each_band(
        &self,
        entries: u64,
        height: u64,
        mut visit: impl FnMut(Range<u64>, Band) -> Result<()>,
    ) -> Result<()> {
        let all = self.shape()[0];
        let at_once = (entries / ROW_COST).clamp(1, all).next_multiple_of(height);
        for first in (0..all).step_by(at_once as usize) {
            let (many, mut start) = (self.band(first..all.min(first + at_once))?, first);
            if many.stored_entries() <= entries {
                visit(first..first + many.rows.len() as u64, many)?;
                continue;
            }
            for rows in many.groups(entries, height as usize, 0) {
                let from_zero =
                    rows.iter().zip(0..).map(|(row, place)| Row { place, ..row.clone() });
                let end = start + rows.len() as u64;
                visit(start..end, Band { of: self, rows: from_zero.collect() })?;
                start = end;
            }
        }
        Ok(())
    }

    /// Threads stop at whichever fault they meet first. The walk always gives the same report.
    fn in_full(&self, error: Error) -> Error {
        let walk = || self.gather.entries(&|_, _| Ok(()));
        if matches!(error, Error::Invalid(_)) { walk().err().unwrap_or(error) } else { error }
    }
}

impl Band<'_> {
    /// The stored elements of its fibres' rows, some of which the view's columns may leave out.
    pub fn stored_entries(&self) -> u64 {
        self.rows.iter().map(|row| self.of.length(row)).sum()
    }

    /// What it takes of a band's room, counted in entries.
    pub fn cost(&self) -> u64 {
        self.stored_entries() + ROW_COST * self.rows.len() as u64
    }

    /// Puts the rows in the order of the file, so that near ones share a read, and no chunk of it is
    /// inflated twice.
    fn in_stored_order(mut self) -> Self {
        if !self.of.source.is_in_memory() {
            self.rows.sort_by_key(|row| row.positions.start);
        }
        self
    }

    /// Cuts the rows, at multiples of `height`, into groups of about so many `entries`. A row that
    /// does not follow the one before counts for `jump` more.
    fn groups(&self, entries: u64, height: usize, jump: u64) -> Vec<&[Row]> {
        let (mut groups, mut rest, source) = (Vec::new(), &self.rows[..], self.of.source);
        while !rest.is_empty() {
            let (mut len, mut cost, mut end) = (0, 0, rest[0].positions.start);
            while len < rest.len() && cost < entries.max(1) {
                let Range { start, end: next_end } = rest[len].positions;
                cost += 1 + self.of.length(&rest[len]) + if start > end { jump } else { 0 };
                (len, end) = (len + 1, next_end);
            }
            // Each group that has a row of some blocks would read all of those from a file.
            let others = if source.is_in_memory() { 0 } else { source.block[0] as usize - 1 };
            let shares_blocks = |row: &&Row| row.positions == rest[len - 1].positions;
            len += rest[len..].iter().take(others).take_while(shares_blocks).count();
            groups.extend(rest.split_off(..len.next_multiple_of(height).min(rest.len())));
        }
        groups
    }

    /// The groups of rows that each make one piece.
    fn pieces(&self, height: usize) -> Vec<&[Row]> {
        self.groups(
            PIECE_ENTRIES,
            height,
            if self.of.source.is_in_memory() { 0 } else { READ_COST },
        )
    }

    /// Visits each row's place, its columns and its values, with each group of rows on one core.
    fn for_each_row(
        &self,
        groups: Vec<&[Row]>,
        visit: impl Fn(u64, &[u32], &[u8]) -> Result<()> + Sync + Send,
    ) -> Result<()> {
        let size = self.of.gather.dtype().bytes(1);
        if !self.of.are_as_stored() {
            let groups = groups.into_iter().map(|rows| (rows, ())).collect();
            return self.visit(
                groups,
                true,
                || (),
                |rows, piece, (), ()| {
                    rows.iter().zip(piece.rows()).try_for_each(|(row, own)| {
                        let values = &piece.values()[own.start * size..own.end * size];
                        visit(row.place.into(), &piece.columns()[own], values)
                    })
                },
            );
        }
        self.for_each_span(groups, |positions, rows, spare| {
            let span = self.of.source.read(positions, true)?;
            rows.iter().enumerate().try_for_each(|(k, row)| {
                rows.get(k + 1).inspect(|next| span.prefetch(&next.positions));
                let (columns, values) = span.entries(&row.positions, spare)?;
                visit(row.place.into(), columns, values)
            })
        })
    }

    /// For rows that are as they are stored, and so need no piece. Visits those that share a read, with
    /// their positions and with spare memory for a row's indices.
    fn for_each_span(
        &self,
        groups: Vec<&[Row]>,
        visit: impl Fn(Range<u64>, &[Row], &mut Vec<u32>) -> Result<()> + Sync,
    ) -> Result<()> {
        let outcome = parallel::try_for_each(groups, |rows| {
            let spare = &mut Vec::new();
            self.of.spans(rows).try_for_each(|(positions, rows)| visit(positions, rows, spare))
        });
        outcome.map_err(|error| self.of.in_full(error))
    }

    /// Reads each group of rows, on all cores, and visits it with what the caller has for it. `spare`
    /// is memory that a thread keeps from one piece to the next.
    fn visit<T: Send, S>(
        &self,
        groups: Vec<(&[Row], T)>,
        with_values: bool,
        spare: impl Fn() -> S + Sync + Send,
        visit: impl Fn(&[Row], &Piece, T, &mut S) -> Result<()> + Sync + Send,
    ) -> Result<()> {
        let one = |(piece, spare): &mut (Piece, S), (rows, own)| {
            checkpoint()?;
            piece.read(self.of, rows, with_values)?;
            visit(rows, piece, own, spare)
        };
        // Each split of the work makes new spare memory, so there are only a few for each thread.
        let least = groups.len().div_ceil(8 * rayon::current_num_threads()).max(1);
        let groups = groups.into_par_iter().with_min_len(least);
        let outcome = groups.try_for_each_init(|| (Piece::default(), spare()), one);
        outcome.map_err(|error| self.of.in_full(error))
    }
}

#[cfg(test)]
mod tests {
    use crate::{
        Device, Format, Tensor, ViewOp,
        layout::tests::{slice, take},
    };

    #[test]
    fn which_views_are_rows() -> crate::Result<()> {
        let ones = Tensor::from_ndarray(ndarray::Array2::<f32>::ones((9, 20)))?;
        let found = |format: &str, ops: &[ViewOp]| {
            let stored = ones.encode(&format.parse::<Format>()?.into())?;
            let gather =
                ops.iter().try_fold(stored, |view, op| view.view(op))?.values(&Device::Cpu)?;
            let describe = |rows: super::Rows| match rows.shown.places {
                super::Places::Spaced(step) => {
                    (rows.is_turned, rows.shown.first, rows.shown.span, step.get())
                }
                super::Places::Listed(..) => panic!("these columns need no table"),
            };
            Ok::<_, crate::Error>(gather.as_rows().map(describe))
        };
        let example = [take(0, &[7, 2, 7]), slice(":,10::2")];
        assert_eq!(found("CSR", &example)?, Some((false, 10, 9, 2)));
        assert_eq!(found("bsr:2x3", &example)?, Some((false, 10, 9, 2)));
        assert_eq!(found("COO", &example)?, Some((false, 10, 9, 2)));
        assert_eq!(found("CSC", &[slice("1:,::-1")])?, Some((true, 1, 8, 1)));
        assert_eq!(found("CSC", &example)?, None);
        assert_eq!(found("CSR", &[ViewOp::Reshape(vec![20, 9])])?, None);
        Ok(())
    }
}
