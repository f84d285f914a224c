//! Dense codes in the order in which they are quickest to dequantize.
//!
//! That is the order of the output's rows, or a plain transpose of it whose groups run down the columns.
//! In any other, each code and each operand would cost a memory line. They are small beside the values,
//! so they are turned first, and only once however often the launch runs. AWQ's codes are turned one by
//! one. GPTQ has eight codes of a row in each word and its words across the rows, so there whole words
//! are turned.

use binsparse_kernels::across::BoxShape;

use super::{
    Gpu,
    choice::Kernel,
    input::Input,
    launch::{Launch, Placement},
    upload::Inputs,
};
use crate::{
    DType,
    layout::{Digit, Layout, Step, count, whole},
};

impl Inputs {
    /// Turns the codes and the operands that lie across the output's rows, if the storage is dense.
    pub fn turn_codes(&mut self, gpu: &Gpu) {
        let codes = &mut self.layers[0];
        let Some(formula) = self.formula.as_mut().filter(|_| codes.keys.is_none()) else { return };
        codes.turn(gpu, formula.codes, &vec![1; codes.layout.shape().len()]);
        codes.turn_words(gpu);
        for operand in formula.operands.operands_mut() {
            operand.input.turn(gpu, operand.dtype, &operand.input.layout.grain());
        }
    }

    /// The boxes in which the output can be dequantized, if it is a transposed matrix. It starts at
    /// element `start` of its buffer.
    pub fn boxes(&self, start: u64) -> Option<BoxShape> {
        let (Some(formula), [codes]) = (&self.formula, &self.layers[..]) else { return None };
        let (size, per_word) = (128 / self.dtype.bits() as u32, u64::from(32 / codes.bits));
        let (&[_, columns], None) = (&codes.layout.shape()[..], &codes.keys) else { return None };
        let turned = || codes.layout.clone().then(&Step::Permute(vec![1, 0]));
        let fits = start.is_multiple_of(size.into())
            && codes.data.size_in_used().is_multiple_of(16)
            && !lies_along_rows(&codes.layout, 1)
            && has_aligned_runs(&turned(), 4 * per_word);
        if !fits {
            return None;
        }
        let layouts = || formula.operands.operands().map(|(_, operand)| &operand.input.layout);
        let is_shared = |words: &u32| {
            let rows = u64::from(*words) * per_word;
            layouts().all(|layout| {
                layout.grain()[0].is_multiple_of(rows) && layout.lists().next().is_none()
            })
        };
        let (height, excess) = (4 * per_word as u32, columns as u32 % size);
        let shared_words = [4, 2, 1].into_iter().find(is_shared)?;
        let shape = BoxShape { size, height, excess, shared_words };
        // Each box must start its rows at the same places in a chunk as the first one does.
        ((height * excess).is_multiple_of(size) && columns >= shape.width().into()).then_some(shape)
    }

    /// Whether each `size` elements of the output, which starts at element `start` of its buffer, are
    /// one aligned run of dense codes that share their operands.
    pub fn is_aligned(&self, size: u64, start: u64) -> bool {
        let (Some(formula), [codes]) = (&self.formula, &self.layers[..]) else { return false };
        let flat = |input: &Input| input.layout.clone().coalesced(false);
        let is_constant = |layout: &Layout| {
            let last = layout.shape().len() - 1;
            [layout.shape()[last], layout.grain()[last]].iter().all(|n| n.is_multiple_of(size))
        };
        let is_shared = |input: &Input| is_constant(&input.layout) || is_constant(&flat(input));
        start.is_multiple_of(size)
            && codes.keys.is_none()
            && has_aligned_runs(&flat(codes), size)
            && formula.operands.operands().all(|(_, operand)| is_shared(&operand.input))
    }
}

/// Whether rows move through the stored elements one by one, for more than `len` of them. This rules
/// out a transpose in a fraction of the time that looking for one takes.
fn lies_along_rows(layout: &Layout, len: u64) -> bool {
    let moves = |digit: &Digit| digit.stride != 0 && digit.extent > 1;
    let row = layout.single_stage().and_then(|stage| stage.axes.last());
    let inner = row.and_then(|row| row.digits.iter().copied().rfind(moves));
    inner.is_some_and(|digit| digit.stride.abs() == 1 && digit.extent > len)
}

/// Whether each `len` elements of a dense layout's rows lie together, from a multiple of `len` on.
fn has_aligned_runs(layout: &Layout, len: u64) -> bool {
    let Some(stage) = layout.single_stage() else { return false };
    let (row, digits) = (&stage.axes[stage.axes.len() - 1], Vec::from_iter(stage.digits()));
    let Some((inner, outer)) = digits.split_last().filter(|_| !row.digits.is_empty()) else {
        return false;
    };
    let strides = outer.iter().map(|digit| digit.stride.unsigned_abs());
    let edges = [row.offset, row.extent, inner.extent, stage.base[1].unsigned_abs()];
    inner.stride == 1 && strides.chain(edges).all(|edge| edge.is_multiple_of(len))
}

impl Input {
    /// If the elements are transposed, copies one of each `block` to a row-major buffer and reads that.
    fn turn(&mut self, gpu: &Gpu, dtype: DType, block: &[u64]) {
        if lies_along_rows(&self.layout, 1) {
            return;
        }
        let layout = self.layout.sampled(block);
        let grid = layout.shape();
        if self.copy_across(gpu, Self { layout, ..self.clone() }, dtype) {
            let blocks = Layout::blocks(&self.layout.shape(), block);
            self.layout = blocks.addressed(&whole(&grid), 0, 1);
        }
    }

    /// The same, where each word has elements of one row.
    fn turn_words(&mut self, gpu: &Gpu) {
        let (shape, per_word) = (self.layout.shape(), u64::from(32 / self.bits));
        if per_word == 1
            || lies_along_rows(&self.layout, per_word)
            || !has_aligned_runs(&self.layout, per_word)
        {
            return;
        }
        let mut word = vec![1; shape.len()];
        word[shape.len() - 1] = per_word;
        let to_word = Layout::blocks(&[1, self.layout.bounds()[1].end], &[1, per_word]);
        let layout = self.layout.sampled(&word).over(&to_word);
        if self.copy_across(gpu, Self { layout, bits: 32, ..self.clone() }, DType::U32) {
            self.layout = Layout::identity(&shape).addressed(&whole(&shape), 0, 1);
        }
    }

    /// If `view` is a transpose, takes a row-major copy of it as the data, and says so.
    fn copy_across(&mut self, gpu: &Gpu, view: Self, dtype: DType) -> bool {
        let bytes = dtype.bytes(count(view.layout.shape()) as usize) as u64;
        let inputs = Inputs::dense(view, dtype);
        let job = inputs.job(gpu, Placement::START);
        let kernel = job.kernel();
        let is_across = matches!(kernel, Kernel::Transpose(_)) && bytes <= gpu.limit;
        if is_across {
            self.data = gpu.allocate(bytes);
            Launch::of(gpu, kernel, inputs, Placement::START, job.bits).run(gpu, &self.data, None);
        }
        is_across
    }
}
