//! The shape to give a flat buffer so that the box around a view is as small as it can be.
//!
//! Only the box around a view is read. Reshape a vector of 1000 elements to 10 x 100, and slice
//! columns `3..5`. In the vector, the box is `3..905`. But dense values can be given any shape. Seen
//! from position 3 as a 10 x 100 matrix, the box is `[0..10, 0..2]`, which is just the 20 elements.

use super::Layout;

impl Layout {
    /// For a layout into one buffer, gives the position of its lowest element, a row-major shape for
    /// the buffer from there on, and the layout over that shape.
    pub fn nested(mut self) -> (u64, Vec<u64>, Self) {
        let reach = self.bounds().remove(0);
        let bottom = &mut self.stages[0];
        let mut digits: Vec<_> = bottom
            .axes
            .iter_mut()
            .flat_map(|axis| &mut axis.digits)
            .filter(|digit| digit.stride != 0)
            .collect();
        digits.sort_by_key(|digit| digit.stride.abs());
        // A stride starts a new dimension if all finer digits together stay below it, and it divides
        // all coarser strides. `units` are the strides of those dimensions, the outermost first.
        let (mut units, mut finer_span) = (vec![1], 0);
        for (index, digit) in digits.iter().enumerate() {
            let unit = digit.stride.abs();
            if unit > finer_span.max(1)
                && digits[index..].iter().all(|coarser| coarser.stride % unit == 0)
            {
                units.insert(0, unit);
            }
            finer_span += digit.span().abs();
        }
        let mut base = vec![0; units.len()];
        for digit in digits {
            digit.dim = units.partition_point(|&unit| unit > digit.stride.abs());
            digit.stride /= units[digit.dim];
            base[digit.dim] -= digit.span().min(0);
        }
        bottom.base = base;
        let outermost = (reach.end - reach.start).div_ceil(units[0] as u64);
        let shape =
            [outermost].into_iter().chain(units.windows(2).map(|pair| (pair[0] / pair[1]) as u64));
        (reach.start, shape.collect(), self)
    }
}

#[cfg(test)]
mod tests {
    use crate::{
        ViewOp,
        layout::tests::{slice, viewed},
    };

    #[test]
    fn the_example() {
        let columns = viewed(&[1000], &[ViewOp::Reshape(vec![10, 100]), slice(":,3:5")]);
        assert_eq!(columns.bounds()[0], 3..905);
        let (first, shape, layout) = columns.nested();
        assert_eq!((first, shape, layout.bounds()), (3, vec![10, 100], vec![0..10, 0..2]));
    }
}
