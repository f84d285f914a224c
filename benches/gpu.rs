//! Times the GPU paths on the inputs that `gpu_peers.py` wrote, and checks each result against the CPU's.
//!
//! Usage: `cargo bench --bench gpu -- FOLDER [--wgpu] [FILTER...]`. A filter is part of the name of a job;
//! `^` and `$` match its ends.

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use binsparse::{
    Codes, DType, Dense, Device, DeviceName, Formula, Gpu, GpuTensor, Grid, Result, Role, Scheme,
    Span, Tensor, ViewOp,
    cubecl::{self, prelude::*, std::tensor::TensorHandle},
};

/// Bytes read and written per millisecond by a large copy on an H100.
const BANDWIDTH: f64 = 2.97e9;
/// A launch and its wait cost 0.1 ms, so this many are queued and waited for together.
const QUEUED: u32 = 20;
/// Under Vulkan the first jobs after a pause are slower, by up to two thirds.
const WARM_UP: Duration = Duration::from_millis(150);

struct Bench {
    gpu: Gpu,
    folder: PathBuf,
    filters: Vec<String>,
}

fn median_ms(mut run: impl FnMut() -> Result<()>) -> Result<f64> {
    let timed = |_| {
        let start = Instant::now();
        run().map(|()| start.elapsed().as_secs_f64() * 1e3)
    };
    let mut times: Vec<f64> = (0..8).map(timed).collect::<Result<_>>()?;
    times[1..].sort_by(f64::total_cmp);
    Ok(times[4])
}

/// The wall time of a queued job, and the device's own time for one.
fn queued_ms(
    target: &mut GpuTensor,
    enqueue: impl Fn(&mut GpuTensor) -> Result<()> + Sync,
) -> Result<[f64; 2]> {
    let mut batch = || (0..QUEUED).try_for_each(|_| enqueue(target)).and_then(|()| target.wait());
    let start = Instant::now();
    while start.elapsed() < WARM_UP {
        batch()?;
    }
    let all = median_ms(batch)?;
    let (client, mut least) = (target.gpu().client().clone(), f64::INFINITY);
    for _ in 0..5 {
        let (queued, time) =
            client.profile(|| enqueue(target), "job").expect("the device has a timer");
        queued?;
        least = least.min(
            cubecl::future::block_on(time.resolve())
                .map_or(least, |ticks| ticks.duration().as_secs_f64() * 1e3),
        );
    }
    Ok([all / f64::from(QUEUED), least])
}

fn report(job: &str, [ms, kernels]: [f64; 2], bytes: f64) {
    println!(
        "{job:32} {ms:9.3} ms  floor {:.3}  {:3.0}%  kernels alone {kernels:.3}",
        bytes / BANDWIDTH,
        100.0 * bytes / BANDWIDTH / ms
    );
}

/// Compares the first, the middle and the last rows. A GPU's code may be one step off at a near tie.
fn check(result: &GpuTensor, tensor: &Tensor, rounds: bool) -> Result<()> {
    let rows = tensor.shape()[0] as i64;
    let band = (rows / 256).max(1);
    for start in [0, rows / 2, rows - band] {
        let window = [Span::from(start..start + band)];
        let (found, expected) =
            (result.slice(window)?.to_dense()?, tensor.slice(window)?.to_dense(&Device::Cpu)?);
        let wrong = found.values.iter().zip(&expected.values[..]).filter(|(a, b)| a != b).count();
        assert!(
            found.values.len() == expected.values.len()
                && wrong <= usize::from(rounds) * found.values.len() / 10_000
        );
        assert!(
            found.operand(Role::Scales).map(|grid| &grid.data[..])
                == expected.operand(Role::Scales).map(|grid| &grid.data[..])
        );
    }
    Ok(())
}

fn random_codes(dtype: DType, shape: [u64; 2], block: Option<[u64; 2]>) -> Result<Tensor> {
    let mut values = vec![0; (shape[0] * shape[1] * dtype.bits() as u64).div_ceil(8) as usize];
    fastrand::Rng::with_seed(1).fill(&mut values);
    let mut codes = Dense::new(shape, dtype, values);
    codes.formula = block.map(|block| {
        let count = shape[0].div_ceil(block[0]) * shape[1].div_ceil(block[1]);
        let scales: Vec<f32> = (0..count).map(|k| 0.01 + (k % 1009) as f32 / 1009.0).collect();
        Formula::scaled(Grid::new(&shape, &block, DType::F32, scales.into()))
    });
    Tensor::from_dense(codes)
}

impl Bench {
    fn wants(&self, job: &str) -> bool {
        self.filters.is_empty()
            || self.filters.iter().any(|filter| format!("^{job}$").contains(filter))
    }

    fn resident(&self, job: &str, tensor: &Tensor, rounds: bool) -> Result<()> {
        if !self.wants(job) {
            return Ok(());
        }
        let (resident, sizes) = (tensor.upload(&self.gpu)?, tensor.inspect()?);
        let mut dense = resident.materialize()?;
        let ms = queued_ms(&mut dense, |target| resident.enqueue_into(target))?;
        report(job, ms, (sizes.stored_bytes.unwrap_or(0) + sizes.dense_bytes) as f64);
        check(&dense, tensor, rounds)
    }

    fn sparse(&self) -> Result<()> {
        let files = self
            .folder
            .read_dir()
            .expect("the folder of inputs")
            .map(|entry| entry.expect("an input").path());
        let mut files: Vec<_> = files
            .filter(|path| path.extension().is_some_and(|extension| extension == "h5"))
            .collect();
        files.sort();
        for path in files {
            let (name, tensor) =
                (path.file_stem().unwrap_or_default().to_string_lossy(), binsparse::open(&path)?);
            self.resident(&name, &tensor, false)?;
            if ["bsr_16x16", "bsr_32x32", "bsr_4x4_odd", "csr_1"].contains(&&*name) {
                self.resident(
                    &format!("{name} to q4s"),
                    &tensor.quantize(Scheme::new(Codes::Q4S).with_block([32]))?,
                    true,
                )?;
            }
        }
        Ok(())
    }

    fn packed(&self) -> Result<()> {
        let transpose = [ViewOp::Permute(vec![1, 0])];
        let jobs: [(&str, &[ViewOp], Option<DType>); 8] = [
            ("transpose", &transpose, None),
            ("transpose, flatten", &[transpose[0].clone(), ViewOp::Reshape(vec![-1])], None),
            ("slice 1:,3:-2", &[ViewOp::Slice(vec![(1..).into(), (3, -2).into()])], None),
            ("flip", &[ViewOp::Flip(vec![0, 1])], None),
            ("to float32", &[], Some(DType::F32)),
            ("to float16", &[], Some(DType::F16)),
            ("to bfloat16", &[], Some(DType::BF16)),
            ("transpose to float16", &transpose, Some(DType::F16)),
        ];
        let square = [16384; 2];
        for (name, dtype, shape) in [
            ("int4", DType::I4, square),
            ("int2", DType::I2, square),
            ("int8", DType::I8, square),
            ("int4 4097x11008", DType::I4, [4097, 11008]),
        ] {
            let tensor = random_codes(dtype, shape, Some([1, 32]))?;
            let source = tensor.to_gpu(&self.gpu)?;
            for (job, ops, wanted) in
                jobs.iter().filter(|(job, ..)| self.wants(&format!("{name} {job}")))
            {
                let view = ops.iter().try_fold(source.clone(), |view, op| view.view(op))?;
                let mut result =
                    wanted.map_or_else(|| view.contiguous(), |dtype| view.dequantize(dtype))?;
                let ms = queued_ms(&mut result, |target| view.enqueue_into(target))?;
                let bits = dtype.bits() + wanted.map_or(dtype.bits(), |wanted| wanted.bits() + 1);
                report(
                    &format!("{name} {job}"),
                    ms,
                    (view.shape().iter().product::<u64>() * bits as u64 / 8) as f64,
                );
                let expected = ops.iter().try_fold(tensor.clone(), |view, op| view.view(op))?;
                check(
                    &result,
                    &wanted.map_or(Ok(expected.clone()), |dtype| expected.astype(dtype))?,
                    false,
                )?;
            }
        }
        if self.wants("CubeCL") { self.cubecl_transpose() } else { Ok(()) }
    }

    /// The presets on a layer of 14336 x 4096, there and back, and rows by a step and by a list.
    fn layer(&self) -> Result<()> {
        if !self.wants("layer") {
            return Ok(());
        }
        let values = random_codes(DType::I8, [14336, 4096], Some([1, 8]))?.astype(DType::F32)?;
        let values = Tensor::from_dense(values.to_dense(&Device::Cpu)?)?;
        for codes in [Codes::Q4_0, Codes::Q4_1, Codes::Q8_0, Codes::Mxfp4, Codes::Nvfp4, Codes::Nf4]
        {
            let quantized = values.quantize(Scheme::new(codes))?;
            self.resident(&format!("layer to {codes}"), &quantized, true)?;
            let packed = Tensor::from_dense(quantized.to_dense(&Device::Cpu)?)?;
            self.resident(&format!("layer from {codes}"), &packed.astype(DType::BF16)?, false)?;
        }
        let rows = (0..14336_u64).map(|k| k * 7919 % 14336);
        self.resident("layer, listed rows", &values.take(0, rows)?, false)
    }

    fn cubecl_transpose(&self) -> Result<()> {
        let source = random_codes(DType::I4, [16384; 2], None)?.to_gpu(&self.gpu)?;
        let (client, word) = (self.gpu.client(), u32::elem_type_native());
        let transposed = TensorHandle::new(
            source.only_shard()?.handle().clone(),
            [2048, 16384],
            [1, 2048],
            word,
        );
        let ms = median_ms(|| {
            for _ in 0..QUEUED {
                cubecl::std::tensor::into_contiguous_packed(
                    client,
                    transposed.clone().binding(),
                    0,
                    &[16384; 2],
                    8,
                    word,
                );
            }
            source.wait()
        })?;
        println!(
            "{:32} {:9.3} ms  CubeCL's into_contiguous_packed",
            "int4 transpose",
            ms / f64::from(QUEUED)
        );
        Ok(())
    }

    fn load(&self, name: &str) -> Result<()> {
        let job = format!("load {name}");
        if self.wants(&job) {
            let load = |path: &Path| binsparse::open(path)?.to_gpu(&self.gpu);
            let (path, start) = (self.folder.join(name), Instant::now());
            let first = load(&path).map(|_| start.elapsed())?;
            println!(
                "{job:32} {:9.3} ms  first call {first:.0?}",
                median_ms(|| load(&path).map(drop))?
            );
            check(&load(&path)?, &binsparse::open(&path)?, false)?;
        }
        Ok(())
    }

    /// A 16 GiB result, from a transposed input that no one buffer holds either.
    fn shards(&self) -> Result<()> {
        if self.wants("16 GiB") {
            let side = 1 << 16;
            let tensor =
                random_codes(DType::I8, [side; 2], None)?.astype(DType::F32)?.permute([1, 0])?;
            let start = Instant::now();
            let dense = tensor.to_gpu(&self.gpu)?;
            println!(
                "{:32} {:9.0} ms  {} shards",
                "16 GiB, transposed",
                start.elapsed().as_millis(),
                dense.shards().len()
            );
            for (index, shard) in dense.shards().iter().enumerate() {
                let first = shard.corner()[0] as i64;
                let rows = tensor.slice([Span::from(first..first + shard.shape()[0] as i64)])?;
                check(&dense.shard(index).expect("a listed shard"), &rows, false)?;
            }
            let (vast, start) = (
                binsparse::open(self.folder.join("csr_1.h5"))?.expand([400, 16384, 16384])?,
                Instant::now(),
            );
            let refusal = vast.to_gpu(&self.gpu).expect_err("no device has 400 GiB");
            println!("{:32} {:9.0} ms  {refusal}", "400 GiB", start.elapsed().as_millis());
            check(&tensor.slice([..256])?.to_gpu(&self.gpu)?, &tensor.slice([..256])?, false)?;
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1).filter(|argument| !argument.starts_with("--"));
    let wants_wgpu = std::env::args().any(|argument| argument == "--wgpu");
    let (folder, start) =
        (arguments.next().expect("usage: gpu FOLDER [FILTER...]").into(), Instant::now());
    let Device::Gpu(gpu) = if wants_wgpu { DeviceName::Wgpu } else { DeviceName::Gpu }.start()?
    else {
        unreachable!("both names are of GPUs")
    };
    let bench = Bench { gpu, folder, filters: arguments.collect() };
    println!("{} started in {:.0?}", bench.gpu.name(), start.elapsed());
    ["bsr_16x16.h5", "bsr_16x16.gzip.hdf5", "csr_10.h5", "csr_1_small.h5"]
        .into_iter()
        .try_for_each(|name| bench.load(name))?;
    bench.sparse()?;
    bench.packed()?;
    bench.layer()?;
    bench.shards()
}
