//! Whether one triangle still gives the other after a view, casts and a change of layout.

use crate::{
    DType, Descriptor, Structure, Symmetry, Tensor,
    layout::{Step, count},
    plan::Gather,
};

/// The source's structure, if storing one triangle in `target` gives the same bits.
pub(super) fn kept(
    tensor: &Tensor,
    gather: &Gather,
    target: &Descriptor,
    same_layout: bool,
) -> Option<Structure> {
    let source = tensor.descriptor();
    let structure = source.structure?;
    let mut shape = source.shape.clone();
    let treats_axes_alike = tensor.steps.iter().all(|step| {
        shape = step.shape_after(&shape);
        matches!(shape[..], [rows, columns] if rows == columns)
            && match step {
                Step::Slice(region) => region[0] == region[1],
                Step::Sample(axes) => axes[0] == axes[1],
                Step::Take(..) => false,
                Step::Flip(axes) => axes.len() != 1,
                Step::Reshape(_) | Step::Permute(_) | Step::Expand(_) => true,
            }
    });
    let kind = |dtype: DType| {
        let counts = dtype.is_unsigned_integer() || dtype == DType::Bool;
        (counts, dtype.is_signed_integer(), dtype.is_complex())
    };
    let casts_commute = tensor.casts.iter().all(|&dtype| kind(dtype) == kind(source.value_type));
    // A zero that a new block stores has -0 as its mirror, where the source has the fill.
    let adds_zeros = gather.storage.is_sparse()
        && count(&target.storage_shape[target.tail_start()..]) > 1
        && !(same_layout && tensor.steps.is_empty());
    let mirrors_alike = structure.symmetry == Symmetry::Symmetric
        || casts_commute && (target.value_type.is_signed_integer() || !adds_zeros);
    (treats_axes_alike && mirrors_alike).then_some(structure)
}
