//! The rule that a matrix with a structure stores only one triangle.

use super::{Storage, StoredLevel};
use crate::{
    Diagnostic, Result,
    layout::{Preimages, count, whole},
};

impl Storage {
    /// Checks that no block lies wholly in the other triangle. The first is at position `start`.
    pub(super) fn check_triangle(&self, blocks: &[Vec<u64>], start: u64) -> Result<()> {
        let (Some((structure, matrix)), Some(StoredLevel::Sparse { indices, .. })) =
            (&self.structure, self.levels.last())
        else {
            return Ok(());
        };
        let tail = whole(&self.shape[self.tail..]);
        let (size, len) = (count(&self.shape[self.tail..]) as usize, blocks[0].len());
        let (mut reaches, mut strays) = (vec![false; len], vec![false; len]);
        let mut undecided = len;
        const PIECE: usize = 1 << 16;
        for first in (0..len * size).step_by(PIECE) {
            let elements =
                Preimages::of_blocks(blocks, &tail, (first..len * size).take(PIECE).collect());
            matrix.preimages(elements, &mut |found| {
                let pairs = found.columns[0].iter().zip(&found.columns[1]);
                for ((&row, &column), source) in pairs.zip(found.sources) {
                    let block = if size == 1 { source } else { source / size };
                    let stored = structure.stores(row, column);
                    undecided -= usize::from(stored && !reaches[block]);
                    reaches[block] |= stored;
                    strays[block] |= !stored;
                }
                undecided > 0
            });
        }
        let Some(block) = (0..len).find(|&block| strays[block] && !reaches[block]) else {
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
}
