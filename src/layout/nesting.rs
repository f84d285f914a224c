//! The shape of a flat buffer in which a view's bounds are tightest.

use super::Layout;

impl Layout {
    /// For a layout into one buffer: the position of its lowest element, a row-major shape for the
    /// buffer from there on with a dimension for each stride that allows it, and the layout over that.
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
