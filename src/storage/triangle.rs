//! The rule that a matrix with a structure stores only one triangle.

use super::{SparseLevel, Storage, StoredLevel};
use crate::{Diagnostic, Result, layout::Points};

impl Storage {
    /// Checks that no block lies wholly in the other triangle. The first is at position `start`.
    pub(super) fn check_triangle(&self, blocks: &[Vec<u64>], start: u64) -> Result<()> {
        let (Some((structure, matrix)), Some(StoredLevel::Sparse(SparseLevel { indices, .. }))) =
            (&self.structure, self.levels.last())
        else {
            return Ok(());
        };
        if matrix.is_empty() {
            return Ok(());
        }
        let stage = matrix.single_stage().expect("a descriptor's keys need one stage");
        let all = Points { columns: blocks.to_vec(), sources: (0..blocks[0].len()).collect() };
        let Points { columns, sources } = stage.locate_corners(all, &structure.deepest());
        let stray = (0..sources.len()).find(|&k| !structure.stores(columns[0][k], columns[1][k]));
        let Some(block) = stray.map(|k| sources[k]) else {
            return Ok(());
        };
        let (stored, other) = if structure.lower { ("lower", "upper") } else { ("upper", "lower") };
        let place: Vec<u64> = blocks.iter().map(|column| column[block]).collect();
        let fault =
            Diagnostic::error("structure-triangle", "a stored entry lies in the other triangle")
                .in_array(&indices[indices.len() - 1].name, Some(start + block as u64))
                .expected(
                    format!("the {stored} triangle"),
                    format!("{place:?}, in the {other} one"),
                );
        Err(fault.into())
    }
}

impl crate::Structure {
    /// Whether this element is in the stored triangle, which includes the diagonal.
    pub(crate) fn stores(self, row: u64, column: u64) -> bool {
        if self.lower { row >= column } else { row <= column }
    }

    /// Whether the last row, and the last column, of a block are deepest in the stored triangle.
    pub(crate) fn deepest(self) -> [bool; 2] {
        [self.lower, !self.lower]
    }
}
