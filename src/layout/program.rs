//! A layout as straight-line arithmetic, which the CPU and the GPU both run to find an element.
//!
//! For a 4 x 6 matrix in blocks of 2 x 3, with its values in one buffer, the program is:
//!
//! ```text
//! position  = 0
//! position += row % 2 * 3        row /= 2
//! position += row * 12
//! position += column % 3 * 1     column /= 3      the run ends after column % 3 == 2
//! position += column * 6
//! ```
//!
//! Element `(3, 4)` is at `3 + 12 + 1 + 6 = 22`. Its neighbour to the right is at 23, and then the
//! block ends, so a *run* of 2 elements with a stride of 1 starts there. Callers copy whole runs, and
//! so run the program once for each run, not for each element.

use super::{Digit, IndexList, Layout};

/// Computes stored coordinates in registers. The first registers take the view's coordinates, and
/// the last ones end up with the stored coordinates.
///
/// It also finds the length of the run: for how many steps along the view's last axis the result
/// moves by the same stride.
#[derive(Clone, Debug)]
pub(crate) struct Program {
    /// What each register starts from.
    pub initial: Vec<i64>,
    pub instructions: Vec<Instruction>,
    /// The lists that the instructions look into.
    pub lists: Vec<IndexList>,
    /// The stored dimension and the stride of one step in a run. `None` if runs have length 1.
    pub step: Option<(usize, i64)>,
}

/// Takes the lowest digit off register `source`, and adds it times `stride` to register `target`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Instruction {
    pub source: usize,
    pub target: usize,
    /// `None` for the outermost digit, which is all that is left.
    pub radix: Option<u64>,
    pub stride: i64,
    /// Where this digit ends the run, if it does.
    pub edge: Option<Edge>,
    /// If set, the digit is a place in this one of the lists, and the index there is added instead.
    pub list: Option<usize>,
}

/// The value of a digit after which it wraps around: its last if it counts up, or else its first.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Edge {
    Last,
    First,
}

impl Layout {
    pub fn program(&self) -> Program {
        let mut initial = vec![0_i64; self.top().axes.len()];
        let (mut instructions, mut lists) = (Vec::new(), Vec::new());
        // Where one step along the view's last axis leads, as it is followed down the stages.
        let mut step = Some((initial.len().saturating_sub(1), 1_i64));
        for stage in self.stages.iter().rev() {
            // A stage adds a register for the place in each list, and then one for each result.
            let (inputs, places) = (initial.len() - stage.axes.len(), initial.len());
            let outputs = places + stage.lists.len();
            let sum_of = |dim: usize| {
                let listed = stage.lists.iter().position(|(listed, _)| *listed == dim);
                listed.map_or(outputs + dim, |list| places + list)
            };
            initial.resize(outputs + stage.base.len(), 0);
            stage.base.iter().enumerate().for_each(|(dim, &base)| initial[sum_of(dim)] = base);
            let moving = step.filter(|&(_, stride)| stride != 0);
            step = step.map(|_| (0, 0));
            for (index, axis) in stage.axes.iter().enumerate() {
                let source = inputs + index;
                initial[source] = initial[source].wrapping_add_unsigned(axis.offset);
                for (place, &Digit { extent, dim, stride }) in axis.digits.iter().rev().enumerate()
                {
                    let radix = (place + 1 < axis.digits.len()).then_some(extent);
                    let mut edge = None;
                    if let Some((_, by)) = moving.filter(|&(dim, _)| dim == index && place == 0) {
                        // A longer step than 1 could jump over the point where the digit wraps.
                        step = (radix.is_none() || by.abs() == 1).then(|| (dim, by * stride));
                        edge = radix.map(|_| if by > 0 { Edge::Last } else { Edge::First });
                    }
                    let target = if stride == 0 { source } else { sum_of(dim) };
                    instructions.push(Instruction {
                        source,
                        target,
                        radix,
                        stride,
                        edge,
                        list: None,
                    });
                }
            }
            for (dim, list) in &stage.lists {
                instructions.push(Instruction {
                    source: sum_of(*dim),
                    target: outputs + dim,
                    radix: None,
                    stride: 1,
                    edge: None,
                    list: Some(lists.len()),
                });
                lists.push(list.clone());
            }
            step = step.filter(|&(dim, stride)| stride == 0 || stage.list(dim).is_none());
        }
        Program { initial, instructions, lists, step }
    }
}

impl Program {
    /// Puts the lists of these programs into one, with each list that they share only once. Their
    /// instructions then count places from the start of that, so only a kernel can run them.
    #[cfg(feature = "cubecl")]
    pub fn join_lists<'a>(programs: impl Iterator<Item = &'a mut Self>) -> Vec<u32> {
        let (mut joined, mut starts) = (Vec::new(), Vec::<(IndexList, usize)>::new());
        for Self { initial, instructions, lists, .. } in programs {
            for (source, list) in instructions.iter().filter_map(|i| Some((i.source, i.list?))) {
                let list = &lists[list];
                let known = starts.iter().find(|(other, _)| other == list).map(|&(_, start)| start);
                initial[source] += known.unwrap_or(joined.len()) as i64;
                if known.is_none() {
                    starts.push((list.clone(), joined.len()));
                    joined.extend(list.indices().iter().map(|&index| index as u32));
                }
            }
        }
        joined
    }
    /// The last stored coordinate of the element at `coordinates`, and the length of its run.
    #[inline]
    pub fn run(&self, coordinates: &[u64], registers: &mut Vec<u64>) -> (u64, u64) {
        registers.clear();
        registers.extend(self.initial.iter().map(|&start| start as u64));
        for (register, &coordinate) in registers.iter_mut().zip(coordinates) {
            *register = register.wrapping_add(coordinate);
        }
        let mut run = if self.step.is_some() { u64::MAX } else { 1 };
        for &Instruction { source, target, radix, stride, edge, list } in &self.instructions {
            let mut digit = registers[source];
            if let Some(radix) = radix {
                (registers[source], digit) = (digit / radix, digit % radix);
                run = run.min(edge.map_or(run, |edge| match edge {
                    Edge::Last => radix - digit,
                    Edge::First => digit + 1,
                }));
            } else if let Some(list) = list {
                digit = self.lists[list].indices()[digit as usize];
            }
            registers[target] = registers[target].wrapping_add(digit.wrapping_mul(stride as u64));
        }
        (registers[registers.len() - 1], run)
    }
}

#[cfg(test)]
mod tests {
    use crate::layout::tests::blocked_matrix;

    #[test]
    fn the_example() {
        let program = blocked_matrix().positions_in(&[2, 2, 2, 3]).program();
        assert_eq!(program.run(&[3, 4], &mut Vec::new()), (22, 2));
        assert_eq!(program.step, Some((0, 1)));
    }
}
