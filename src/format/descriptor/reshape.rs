//! The rules on shapes: from the levels and `storage_shape`, through the four keys, to `shape`.

use super::{
    Descriptor,
    draft::{Draft, Key},
    product,
    report::{Path, Report},
    total_rank,
};
use crate::Diagnostic;

/// The four keys, in the order in which they apply.
pub(super) struct Reshaping {
    pub split_dims: Key<Vec<Vec<u64>>>,
    pub combine_dims: Key<Vec<Vec<usize>>>,
    pub slice: Key<Vec<[u64; 2]>>,
    pub transpose: Key<Vec<usize>>,
    /// Where `transpose` stands, unless a format's name implies it.
    pub transpose_path: Option<Path>,
}

/// A shape, or `None` after a fault.
type Shape = Option<Vec<u64>>;

impl Reshaping {
    /// The shape after `storage_shape` and after each key that is present.
    fn steps(&self, storage_shape: Shape, report: &mut Report) -> Vec<(&'static str, Shape)> {
        fn apply<T>(
            steps: &mut Vec<(&'static str, Shape)>,
            name: &'static str,
            key: &Key<T>,
            step: impl FnOnce(Option<&[u64]>, &T) -> Shape,
        ) {
            if !key.is_absent() {
                let before = steps.last().and_then(|(_, shape)| shape.as_deref());
                let after = key.given().and_then(|value| step(before, value));
                steps.push((name, after));
            }
        }
        let path = self.transpose_path.clone().unwrap_or_else(|| Path::of("format"));
        let mut steps = vec![("storage_shape", storage_shape)];
        apply(&mut steps, "split_dims", &self.split_dims, |s, key| split(s, key, report));
        apply(&mut steps, "combine_dims", &self.combine_dims, |s, key| combine(s, key, report));
        apply(&mut steps, "slice", &self.slice, |s, key| slice(s, key, report));
        apply(&mut steps, "transpose", &self.transpose, |s, key| transpose(s, key, path, report));
        steps
    }

    fn result(&self, storage_shape: Shape, report: &mut Report) -> Shape {
        self.steps(storage_shape, report).pop()?.1
    }

    /// The mend that makes the keys give `shape`, after the two commonest slips: a `transpose` in
    /// NumPy's order, and padding that no `slice` cuts off.
    fn key_that_gives(&self, shape: &[u64], storage_shape: Shape) -> Option<String> {
        let steps = self.steps(storage_shape, &mut Report::default());
        let untransposed = steps.into_iter().rfind(|(key, _)| *key != "transpose")?.1?;
        if untransposed.len() != shape.len() {
            return None;
        }
        let order = self.transpose.given().map(Vec::as_slice);
        if let Some(order) = order.filter(|_| stored_order(&untransposed, order) == shape) {
            let mut inverse: Vec<_> = (0..order.len()).collect();
            inverse.sort_by_key(|&dim| order[dim]);
            return Some(format!(
                "`transpose` is the inverse of NumPy's argument: write \"transpose\": {inverse:?}"
            ));
        }
        let wanted = stored_order(shape, order);
        let padded = wanted.iter().zip(&untransposed).all(|(wanted, extent)| wanted <= extent);
        let bounds: Vec<_> = wanted.iter().map(|&extent| [0, extent]).collect();
        (padded && self.slice.is_absent())
            .then(|| format!("to cut the padding off, add \"slice\": {bounds:?}"))
    }

    fn only_transposes(&self) -> bool {
        self.split_dims.is_absent() && self.combine_dims.is_absent() && self.slice.is_absent()
    }
}

impl Descriptor {
    /// The shape that the levels describe, then the shape after each reshaping key that is present,
    /// each with its key's name. The last is `shape`.
    pub fn shape_steps(&self) -> Vec<(&'static str, Vec<u64>)> {
        let reshaping = Reshaping {
            split_dims: self.split_dims.clone().into(),
            combine_dims: self.combine_dims.clone().into(),
            slice: self.slice.clone().into(),
            transpose: self.transpose.clone().into(),
            transpose_path: None,
        };
        let steps = reshaping.steps(Some(self.storage_shape.clone()), &mut Report::default());
        steps.into_iter().map_while(|(name, shape)| Some((name, shape?))).collect()
    }
}

/// Checks the shapes. Gives the one that the levels describe, if it is known and they fit it.
pub(super) fn check(draft: &Draft, report: &mut Report) -> Shape {
    let (shape, reshaping) = (draft.shape.as_ref(), &draft.reshaping);
    let transposes_beside = reshaping.transpose_path == Some(Path::of("transpose"));
    match &draft.storage_shape {
        Key::Absent if reshaping.only_transposes() && !transposes_beside => {
            let shape = shape.filter(|shape| levels_fit(draft, "shape", shape, report));
            reshaping.result(shape.cloned(), report)?;
            Some(stored_order(shape?, reshaping.transpose.given().map(Vec::as_slice)))
        }
        Key::Absent => {
            let stored = shape?;
            let logical = reshaping.result(Some(stored.clone()), &mut Report::default())?;
            let mut mend = format!(
                "if `shape` is the stored shape, as in the first draft of these keys, write \
                 \"storage_shape\": {stored:?}, \"shape\": {logical:?}"
            );
            if reshaping.only_transposes() {
                let stored = stored_order(stored, reshaping.transpose.given().map(Vec::as_slice));
                mend += &format!("; if it is the logical one, add \"storage_shape\": {stored:?}");
            }
            report.suggest("storage-shape", mend);
            None
        }
        storage_shape => {
            let stored = storage_shape.given();
            let stored = stored.filter(|shape| levels_fit(draft, "storage_shape", shape, report));
            if let (Some(result), Some(shape)) = (reshaping.result(stored.cloned(), report), shape)
                && result != *shape
            {
                let message = "`shape` is not what `storage_shape` and the reshaping keys give";
                let fault = Diagnostic::error("result-shape", message)
                    .expected(format!("{result:?}"), format!("{shape:?}"));
                report.at(Path::of("shape"), fault);
                if let Some(mend) = reshaping.key_that_gives(shape, stored.cloned()) {
                    report.suggest("result-shape", mend);
                }
            }
            stored.cloned()
        }
    }
}

/// Whether the levels, if they are known, take as many dimensions as the shape under `key` has.
fn levels_fit(draft: &Draft, key: &str, shape: &[u64], report: &mut Report) -> bool {
    let Some(rank) = draft.levels.as_deref().map(total_rank) else { return true };
    if rank != shape.len() {
        let levels = draft.format.map_or("the levels".into(), |f| format!("the format {}", f.name));
        let message = format!("the rank of `{key}` is not that of {levels}");
        let fault = Diagnostic::error("level-rank", message)
            .expected(format!("rank {rank}"), format!("rank {}", shape.len()));
        report.at(Path::of(key), fault);
    }
    rank == shape.len()
}

pub(super) fn within_rank(path: &Path, rank: usize, report: &mut Report) -> bool {
    if rank > Descriptor::MAX_RANK {
        let fault =
            Diagnostic::error("limit", format!("`{}` has too many dimensions", path.name()))
                .expected(format!("at most {}", Descriptor::MAX_RANK), rank);
        report.at(path.clone(), fault);
    }
    rank <= Descriptor::MAX_RANK
}

/// The extents of a logical shape in stored order. Dimensions that it lacks are left out.
pub(super) fn stored_order(shape: &[u64], transpose: Option<&[usize]>) -> Vec<u64> {
    match transpose {
        Some(order) => order.iter().filter_map(|&dim| shape.get(dim).copied()).collect(),
        None => shape.to_vec(),
    }
}

pub(super) fn is_permutation(dims: &[usize]) -> bool {
    (0..dims.len()).all(|dim| dims.contains(&dim))
}

/// The shape, if the list at `path` has one of its `length` entries for each dimension.
fn one_each<'a>(
    rule: &'static str,
    path: &Path,
    length: usize,
    shape: Option<&'a [u64]>,
    report: &mut Report,
) -> Option<&'a [u64]> {
    let shape = shape?;
    if length != shape.len() {
        let message = format!("`{}` needs one entry for each dimension of {shape:?}", path.name());
        report.at(path.clone(), Diagnostic::error(rule, message).expected(shape.len(), length));
    }
    (length == shape.len()).then_some(shape)
}

fn split(shape: Option<&[u64]>, lists: &[Vec<u64>], report: &mut Report) -> Shape {
    let path = Path::of("split_dims");
    let shape = one_each("split-dims", &path, lists.len(), shape, report);
    let mut sound = shape.is_some();
    for (dim, (&extent, parts)) in shape.into_iter().flatten().zip(lists).enumerate() {
        let product = product(parts.iter().copied());
        if product != Some(extent) {
            let message = format!("the parts do not multiply to the extent of dimension {dim}");
            let found = product.map_or("2^63 or more".into(), |product| product.to_string());
            let fault = Diagnostic::error("split-dims", message).expected(extent, found);
            report.at(path.join(dim), fault);
            sound = false;
        }
    }
    let result = lists.concat();
    (within_rank(&path, result.len(), report) && sound).then_some(result)
}

fn combine(shape: Option<&[u64]>, groups: &[Vec<usize>], report: &mut Report) -> Shape {
    let path = Path::of("combine_dims");
    let named = groups.concat();
    let rank = shape.map(<[u64]>::len);
    if let Some(fault) = each_once("combine-dims", &named, rank) {
        report.at(path, fault);
        return None;
    }
    let shape = shape?;
    let extents = groups.iter().enumerate().map(|(k, group)| {
        let extent = product(group.iter().map(|&dim| shape[dim]));
        if extent.is_none() {
            let message = "the combined extent is 2^63 or more";
            report.at(path.join(k), Diagnostic::error("combine-dims", message));
        }
        extent
    });
    extents.collect::<Vec<_>>().into_iter().collect()
}

/// The fault, unless `named` holds each of `rank` dimensions once. With no rank, only repeats show.
fn each_once(rule: &'static str, named: &[usize], rank: Option<usize>) -> Option<Diagnostic> {
    let repeated = (0..named.len()).find(|&k| named[..k].contains(&named[k]));
    let message = match repeated {
        Some(k) => format!("dimension {} is named twice", named[k]),
        None => match named.iter().find(|&&dim| rank.is_some_and(|rank| dim >= rank)) {
            Some(dim) => format!("there is no dimension {dim}"),
            None => format!("dimension {} is left out", (0..rank?).find(|d| !named.contains(d))?),
        },
    };
    let expected = match rank {
        Some(rank) => format!("each of {:?} once", Vec::from_iter(0..rank)),
        None => "each dimension once".into(),
    };
    Some(Diagnostic::error(rule, message).expected(expected, format!("{named:?}")))
}

fn slice(shape: Option<&[u64]>, bounds: &[[u64; 2]], report: &mut Report) -> Shape {
    let path = Path::of("slice");
    let shape = one_each("slice", &path, bounds.len(), shape, report);
    let extents = bounds.iter().enumerate().map(|(dim, &[start, end])| {
        let fault = match shape.map(|shape| shape[dim]) {
            _ if start > end => Diagnostic::error("slice", "the slice ends before it starts")
                .expected(format!("an end of at least {start}"), end),
            Some(extent) if end > extent => {
                Diagnostic::error("slice", format!("the slice ends outside dimension {dim}"))
                    .expected(format!("an end of at most {extent}"), end)
            }
            extent => return extent.map(|_| end - start),
        };
        report.at(path.join(dim), fault);
        None
    });
    extents.collect::<Vec<_>>().into_iter().collect::<Shape>().filter(|_| shape.is_some())
}

fn transpose(shape: Option<&[u64]>, order: &[usize], path: Path, report: &mut Report) -> Shape {
    let rank = shape.map_or(order.len(), <[u64]>::len);
    if let Some(fault) = each_once("transpose", order, Some(rank)) {
        report.at(path, fault);
        return None;
    }
    let mut result = vec![0; rank];
    order.iter().zip(shape?).for_each(|(&dim, &extent)| result[dim] = extent);
    Some(result)
}
