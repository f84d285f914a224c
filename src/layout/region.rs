//! Boxes of coordinates, and two ways to cut one into smaller boxes that follow each other in
//! row-major order: into bands of a given size, or in halves until each half is accepted.

use std::ops::Range;

use crate::DType;

/// One range for each dimension.
pub(crate) type Region = Vec<Range<u64>>;

pub(crate) fn whole(shape: &[u64]) -> Region {
    shape.iter().map(|&extent| 0..extent).collect()
}

pub(crate) fn extents(region: &[Range<u64>]) -> Vec<u64> {
    region.iter().map(|range| range.end - range.start).collect()
}

/// The product of `extents`. It saturates, since a sparse tensor's size has no bound.
pub(crate) fn count(extents: impl IntoIterator<Item: std::borrow::Borrow<u64>>) -> u128 {
    use std::borrow::Borrow;
    extents.into_iter().fold(1, |product, extent| product.saturating_mul((*extent.borrow()).into()))
}

/// The bytes of a dense array. Like [`count`], it saturates.
pub(crate) fn bytes(shape: &[u64], dtype: DType) -> u128 {
    count(shape).saturating_mul(dtype.bits() as u128).div_ceil(8)
}

/// The permutation that undoes `order`.
pub(crate) fn inverse(order: &[usize]) -> Vec<usize> {
    let mut inverse: Vec<usize> = (0..order.len()).collect();
    inverse.sort_by_key(|&dim| order[dim]);
    inverse
}

pub(crate) fn row_major(shape: &[u64]) -> Vec<u64> {
    let mut strides = vec![1_u64; shape.len()];
    for dim in (1..shape.len()).rev() {
        strides[dim - 1] = strides[dim].saturating_mul(shape[dim]);
    }
    strides
}

/// The row-major position of `corner` in `shape`.
pub(crate) fn position(corner: impl IntoIterator<Item = u64>, shape: &[u64]) -> u64 {
    corner.into_iter().zip(row_major(shape)).map(|(coordinate, stride)| coordinate * stride).sum()
}

pub(crate) fn corner(region: &[Range<u64>]) -> Vec<u64> {
    region.iter().map(|range| range.start).collect()
}

/// The blocks along each axis.
pub(crate) fn grid_shape(shape: &[u64], block: &[u64]) -> Vec<u64> {
    shape.iter().zip(block).map(|(extent, &block)| extent.div_ceil(block)).collect()
}

/// Offers all of `shape` to `take`, and then the halves of whatever it declines, in row-major order.
/// It must take a single element.
#[cfg(feature = "cubecl")]
pub(crate) fn split(
    shape: &[u64],
    take: &mut dyn FnMut(&Region) -> crate::Result<bool>,
) -> crate::Result<()> {
    split_at(shape, &mut |region| Ok((!take(region)?).then(|| Cut::middle(&extents(region)))))
}

/// Where to cut a box in two.
pub(crate) struct Cut {
    pub axis: usize,
    /// How many coordinates along `axis` go to the first box.
    pub before: u64,
}

impl Cut {
    /// Halves the outermost axis that can be halved.
    pub fn middle(shape: &[u64]) -> Self {
        let axis = shape.iter().position(|&extent| extent > 1).expect("a single element is taken");
        Self { axis, before: shape[axis] / 2 }
    }
}

/// Like [`split`], where `take` declines a box by saying where to cut it.
pub(crate) fn split_at(
    shape: &[u64],
    take: &mut dyn FnMut(&Region) -> crate::Result<Option<Cut>>,
) -> crate::Result<()> {
    let mut pending = if shape.contains(&0) { Vec::new() } else { vec![whole(shape)] };
    while let Some(mut first) = pending.pop() {
        if let Some(Cut { axis, before }) = take(&first)? {
            let (mut second, at) = (first.clone(), first[axis].start + before);
            (first[axis].end, second[axis].start) = (at, at);
            pending.extend([second, first]);
        }
    }
    Ok(())
}

/// A band's extent keeps this many bits below its highest one, and so is at most an eighth short of
/// what fits. The rest is a power of two, which keeps cuts off most stored blocks, and between words.
const BAND_PRECISION: u32 = 3;

/// Cuts `shape` into *bands*: boxes of at most `most` elements, each of which is one stretch of the
/// row-major order. Cuts fall only at multiples of `block`, even if a band must then be larger. An
/// empty shape is one band.
pub(crate) fn bands(
    shape: &[u64],
    most: u64,
    block: &[u64],
) -> impl Iterator<Item = Region> + use<> {
    let mut steps = shape.to_vec();
    for (axis, &extent) in shape.iter().enumerate().take_while(|_| !shape.contains(&0)) {
        let fitting = (u128::from(most) / count(&shape[axis + 1..])) as u64;
        let block = block.get(axis).map_or(1, |&block| block.min(extent));
        let blocks = (fitting / block).max(1);
        let blocks = blocks & !0 << blocks.ilog2().saturating_sub(BAND_PRECISION);
        steps[axis] = if fitting >= extent { extent } else { blocks * block };
        if steps[axis] > 1 || fitting > 0 {
            break;
        }
    }
    let shape = shape.to_vec();
    std::iter::successors(Some(whole(&steps)), move |band: &Region| {
        let axis = (0..shape.len()).rfind(|&axis| band[axis].end < shape[axis])?;
        let mut next = [&band[..=axis], &whole(&steps[axis + 1..])].concat();
        next[axis] = band[axis].end..(band[axis].end + steps[axis]).min(shape[axis]);
        Some(next)
    })
}

/// The fewest boxes of `shape` that hold the elements at these row-major `positions`, in order.
#[cfg(feature = "hdf5")]
pub(crate) fn boxes(mut positions: Range<u64>, shape: &[u64]) -> impl Iterator<Item = Region> {
    let strides = row_major(shape);
    std::iter::from_fn(move || {
        let (start, left) = (positions.start, positions.end - positions.start);
        let axis = strides.iter().position(|&stride| stride <= left && start % stride == 0)?;
        let mut region = whole(shape);
        for (outer, range) in region[..=axis].iter_mut().enumerate() {
            let first = start / strides[outer] % shape[outer];
            *range = first..first + 1;
        }
        region[axis].end = shape[axis].min(region[axis].start + left / strides[axis]);
        positions.start += count(extents(&region)) as u64;
        Some(region)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bands_are_whole_rows_where_a_row_fits() {
        assert!(bands(&[5, 4], 9, &[]).eq([[0..2, 0..4], [2..4, 0..4], [4..5, 0..4]]));
        assert!(bands(&[1, 4], 3, &[]).eq([[0..1, 0..3], [0..1, 3..4]]));
    }
}
