//! A layout flattened to straight-line arithmetic, for the gathers on both devices.

use super::Layout;

/// Computes stored coordinates in registers. The first registers take the view's coordinates, and
/// the last ones end up with the stored coordinates.
///
/// It also finds the *run*: how many steps along the view's last axis move the result evenly.
#[derive(Clone, Debug)]
pub(crate) struct Program {
    /// What each register starts from.
    pub initial: Vec<i64>,
    pub instructions: Vec<Instruction>,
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
}

/// The value of a digit after which it wraps around.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Edge {
    Last,
    First,
}

impl Layout {
    pub fn program(&self) -> Program {
        let mut initial = vec![0_i64; self.top().axes.len()];
        let mut instructions = Vec::new();
        let mut step = Some((initial.len().saturating_sub(1), 1_i64));
        for stage in self.stages.iter().rev() {
            let (inputs, outputs) = (initial.len() - stage.axes.len(), initial.len());
            initial.extend(&stage.base);
            let moving = step.filter(|&(_, stride)| stride != 0);
            step = step.map(|_| (0, 0));
            for (index, axis) in stage.axes.iter().enumerate() {
                let source = inputs + index;
                initial[source] = initial[source].wrapping_add_unsigned(axis.offset);
                for (place, digit) in axis.digits.iter().rev().enumerate() {
                    let radix = (place + 1 < axis.digits.len()).then_some(digit.extent);
                    let mut edge = None;
                    if let Some((_, by)) = moving.filter(|&(dim, _)| dim == index && place == 0) {
                        step = (radix.is_none() || by.abs() == 1)
                            .then(|| (digit.dim, by * digit.stride));
                        edge = radix.map(|_| if by > 0 { Edge::Last } else { Edge::First });
                    }
                    let target = if digit.stride == 0 { source } else { outputs + digit.dim };
                    instructions.push(Instruction {
                        source,
                        target,
                        radix,
                        stride: digit.stride,
                        edge,
                    });
                }
            }
        }
        Program { initial, instructions, step }
    }
}

impl Program {
    /// The last stored coordinate of the element at `coordinates`, and the length of its run.
    #[inline]
    pub fn run(&self, coordinates: &[u64], registers: &mut Vec<u64>) -> (u64, u64) {
        registers.clear();
        registers.extend(self.initial.iter().map(|&start| start as u64));
        for (register, &coordinate) in registers.iter_mut().zip(coordinates) {
            *register = register.wrapping_add(coordinate);
        }
        let mut run = if self.step.is_some() { u64::MAX } else { 1 };
        for &Instruction { source, target, radix, stride, edge } in &self.instructions {
            let mut digit = registers[source];
            if let Some(radix) = radix {
                (registers[source], digit) = (digit / radix, digit % radix);
                run = run.min(edge.map_or(run, |edge| match edge {
                    Edge::Last => radix - digit,
                    Edge::First => digit + 1,
                }));
            }
            registers[target] = registers[target].wrapping_add(digit.wrapping_mul(stride as u64));
        }
        (registers[registers.len() - 1], run)
    }
}
