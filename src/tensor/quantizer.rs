//! The one driver of quantization, for every device and every kind of result.

use std::{ops::Range, sync::OnceLock};

use super::{Device, Tensor};
use crate::{
    DType, Dense, Operand, Quantization, Result, Scheme, cpu,
    layout::{Layout, Step, bands, count, whole},
    plan::Gather,
    values::rule::Rule,
};

/// A quantization that runs on whichever device the tensor is materialized on.
pub(crate) struct Quantizer {
    /// A tensor of `float32` values.
    pub input: Tensor,
    pub scheme: Scheme,
    /// The block along each axis of the input. The first result that needs it fits it to its layout,
    /// and all later ones keep it, so that the tensor has only one set of values.
    block: OnceLock<Vec<u64>>,
    /// The block if that first result is dense.
    dense_block: Vec<u64>,
    rule: OnceLock<Rule>,
    on_cpu: OnceLock<Tensor>,
}

impl Quantizer {
    pub fn new(input: Tensor, scheme: Scheme) -> Result<Self> {
        scheme.check()?;
        let dense_block = scheme.block_for(input.shape(), input.shape())?;
        let (block, rule, on_cpu) = Default::default();
        Ok(Self { input, scheme, block, dense_block, rule, on_cpu })
    }

    fn block(&self) -> &[u64] {
        self.block.get_or_init(|| self.dense_block.clone())
    }

    /// The block for a result whose layout stores `together` as one dense block.
    pub fn block_within(&self, together: &[u64]) -> Result<Vec<u64>> {
        let fitted = self.scheme.block_for(self.input.shape(), together)?;
        Ok(self.block.get_or_init(|| fitted).clone())
    }

    fn rule(&self) -> Result<&Rule> {
        if let Some(known) = self.rule.get() {
            return Ok(known);
        }
        let rule = Rule::new(&self.scheme, || self.input.survey())?;
        Ok(self.rule.get_or_init(|| rule))
    }

    /// The formula of the result after these view `steps`, with the block of each operand.
    pub fn formula(&self, steps: &[Step]) -> Result<Quantization> {
        let shape = self.input.shape();
        let operand = |dtype, block: &[u64]| {
            let layout = steps.iter().fold(Layout::blocks(shape, block), Layout::then);
            Operand { dtype, block: Some(layout.grain()) }
        };
        let single = |_| operand(DType::F32, shape);
        Ok(self.rule()?.formula(|_, dtype| operand(dtype, self.block()), single))
    }

    /// All the codes, in memory. Those of the CPU are kept for the next call.
    pub fn settle(&self, device: &Device) -> Result<Tensor> {
        let is_cpu = matches!(device, Device::Cpu);
        if let Some(known) = self.on_cpu.get().filter(|_| is_cpu) {
            return Ok(known.clone());
        }
        let codes = self.run(&whole(self.input.shape()), self.rule()?, device)?;
        let codes = Tensor::from_dense(codes)?;
        Ok(if is_cpu { self.on_cpu.get_or_init(|| codes).clone() } else { codes })
    }

    /// Gives `sink` the codes in row-major order, about `most` at a time, or one row of blocks if
    /// that is more.
    pub fn for_each_band(
        &self,
        most: u64,
        device: &Device,
        mut sink: impl FnMut(Tensor) -> Result<()>,
    ) -> Result<()> {
        let (shape, mut rule, mut block) = (self.input.shape(), self.rule()?.clone(), self.block());
        // With one scale in all, a pass of its own measures the block, and then bands may cut it.
        if count(shape) > most.into() && block == shape {
            (rule.floor, block) = (rule.recipe.fit.measure(&self.input.survey()?), &[]);
        }
        bands(shape, most, block)
            .try_for_each(|band| sink(Tensor::from_dense(self.run(&band, &rule, device)?)?))
    }

    /// Quantizes a region that cuts no block, or one that the rule's floor has measured.
    fn run(&self, region: &[Range<u64>], rule: &Rule, device: &Device) -> Result<Dense> {
        let gather = self.input.values(device)?.window(region);
        let codes = match device {
            Device::Cpu => on_cpu(&gather, rule, self.block())?,
            #[cfg(feature = "cubecl")]
            Device::Gpu(gpu) => {
                gpu.upload_quantized(&gather, rule, self.block())?.materialize()?.to_dense()?
            }
        };
        self.measure(&gather, || Ok(codes.clone())).map(|()| codes)
    }

    /// The input on the device, from which codes are made there any number of times.
    #[cfg(feature = "cubecl")]
    pub fn upload(&self, gpu: &crate::Gpu) -> Result<crate::Resident> {
        let gather = self.input.values(&Device::Gpu(gpu.clone()))?;
        let resident = gpu.upload_quantized(&gather, self.rule()?, self.block())?;
        self.measure(&gather, || resident.materialize()?.to_dense()).map(|()| resident)
    }

    /// Tells the scheme's meter, if it has one, how near the codes of `input` came to it.
    fn measure(&self, input: &Gather, codes: impl FnOnce() -> Result<Dense>) -> Result<()> {
        let Some(meter) = &self.scheme.meter else { return Ok(()) };
        meter.set_block(self.block());
        meter.compare(input, &Tensor::from_dense(codes()?)?.values(&Device::Cpu)?)
    }
}

/// The CPU is quick along a row. So blocks that run down the columns, such as `[32, 1]`, are
/// quantized in the transpose, whose codes are then turned back.
fn on_cpu(gather: &Gather, rule: &Rule, block: &[u64]) -> Result<Dense> {
    let along = block.iter().rposition(|&extent| extent > 1);
    let Some(along) = along.filter(|&axis| axis + 1 < block.len() && gather.count() > 0) else {
        return cpu::quantize(gather, rule, block);
    };
    let (mut order, mut block) = (Vec::from_iter(0..block.len()), block.to_vec());
    order.swap(along, block.len() - 1);
    block.swap(along, order.len() - 1);
    let swap = Step::Permute(order);
    let turned = cpu::quantize(&gather.clone().then(&swap), rule, &block)?;
    Tensor::from_dense(turned)?.then(swap).to_dense(&Device::Cpu)
}
