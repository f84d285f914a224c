//! Which stored columns a view of rows shows, and where.
//!
//! `x[:, 10::2]` has a first column and a step. `x[:, [7, 4, 5]]` starts at column 4, and needs a
//! table of the places from there on: `[1, 2, HIDDEN, 0]`.

use strength_reduce::StrengthReducedU32 as Divisor;

use crate::layout::Layout;

/// The place of a column that the view does not show.
const HIDDEN: u32 = u32::MAX;
/// A table is made for each band of a job, so it may be as long as the band has entries, within these.
const TABLE_LIMITS: [u64; 2] = [1 << 16, 1 << 18];

pub(super) struct Shown {
    /// The least stored column that is shown, and how many there are from it to the greatest.
    pub first: u32,
    pub span: u32,
    pub places: Places,
}

pub(super) enum Places {
    /// Every so-manyth column, in order.
    Spaced(Divisor),
    /// Each column's place, and whether those rise.
    Listed(Vec<u32>, bool),
}

impl Shown {
    /// For one `row` of a view, whose last stored dimensions are those of blocks of this `width`, if
    /// there are four. `None` if it repeats a column, or has too few `entries` to pay for a table.
    pub fn of(row: &Layout, (rank, width): (usize, u64), entries: u64) -> Option<Self> {
        let to_column = [(0, 0), (0, width as i64), (0, 0), (0, 1)];
        let (row, count) = (row.linearized(&to_column[..rank], 1), row.shape()[1]);
        if let Some(spacing) = row.strided_view().filter(|view| view.strides[1] >= 0) {
            let (first, step) = (spacing.offset as u32, spacing.strides[1].max(1) as u32);
            let span = (count as u32 - 1) * step + 1;
            return Some(Self { first, span, places: Places::Spaced(Divisor::new(step)) });
        }
        let bounds = row.bounds().remove(0);
        let longest = entries.clamp(TABLE_LIMITS[0], TABLE_LIMITS[1]);
        let span = Some(bounds.end - bounds.start).filter(|&span| span.max(count) <= longest)?;
        let all = vec![vec![0; count as usize], (0..count).collect()];
        let (columns, mut places) =
            (row.to_stored(all, count as usize).remove(0), vec![HIDDEN; span as usize]);
        for (column, place) in columns.iter().zip(0..) {
            let before = std::mem::replace(&mut places[(column - bounds.start) as usize], place);
            (before == HIDDEN).then_some(())?;
        }
        let places = Places::Listed(places, columns.is_sorted());
        Some(Self { first: bounds.start as u32, span: span as u32, places })
    }

    /// Whether it has all the columns of its span, in order.
    pub fn is_whole(&self) -> bool {
        matches!(self.places, Places::Spaced(step) if step.get() == 1)
    }

    /// Whether the view has the columns in another order than the storage.
    pub fn is_shuffled(&self) -> bool {
        matches!(self.places, Places::Listed(_, false))
    }

    /// Moves to the front the entries that are shown, and gives their number. Their `columns` are
    /// counted from the first one, and become their places. A value has `N` bytes.
    #[inline(always)]
    pub fn keep<const N: usize>(&self, columns: &mut [u32], values: &mut [u8]) -> usize {
        match &self.places {
            Places::Listed(places, _) => keep_if::<N>(columns, values, |column| {
                let place = places.get(column as usize).copied().unwrap_or(HIDDEN);
                (place, place != HIDDEN)
            }),
            &Places::Spaced(step) => keep_if::<N>(columns, values, |column| {
                let (place, between) = Divisor::div_rem(column, step);
                (place, (between == 0) & (column < self.span))
            }),
        }
    }
}

/// Every entry is moved, and the next one covers it unless it is shown. A branch would be guessed wrong.
#[inline(always)]
fn keep_if<const N: usize>(
    columns: &mut [u32],
    values: &mut [u8],
    find: impl Fn(u32) -> (u32, bool),
) -> usize {
    let mut kept = 0;
    for entry in 0..columns.len() {
        let (place, is_shown) = find(columns[entry]);
        columns[kept] = place;
        values.copy_within(entry * N..(entry + 1) * N, kept * N);
        kept += usize::from(is_shown);
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layout::tests::{slice, take, viewed};

    #[test]
    fn the_example() {
        let shown = |op| Shown::of(&viewed(&[1, 20], &[op]), (2, 1), 0);
        let (spaced, listed) =
            (shown(slice(":,10::2")).unwrap(), shown(take(1, &[7, 4, 5])).unwrap());
        assert_eq!([(spaced.first, spaced.span), (listed.first, listed.span)], [(10, 9), (4, 4)]);
        assert!(
            matches!(listed.places, Places::Listed(table, false) if table == [1, 2, HIDDEN, 0])
        );
        assert!(shown(take(1, &[7, 4, 7])).is_none());
    }
}
