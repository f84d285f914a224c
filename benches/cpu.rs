//! Times the CPU paths, in process, on the inputs that `cpu_peers.py` wrote.
//!
//! Usage: `cargo bench --bench cpu -- FOLDER [FILTER]`

use std::{path::PathBuf, time::Instant};

use binsparse::{Codes, DType, Device, EncodeOptions, Part, Result, Scheme, Span, Tensor};

struct Bench {
    folder: PathBuf,
    filter: String,
}

/// The sum of the values, each weighted by its place, as `cpu_peers.py` computes it.
fn checksum(tensor: &Tensor) -> Result<f64> {
    let values = tensor.astype(DType::F32)?.to_ndarray::<f32>()?;
    Ok(values
        .iter()
        .enumerate()
        .map(|(place, &value)| f64::from(value) * (place % 251) as f64)
        .sum())
}

impl Bench {
    fn open(&self, name: &str) -> Result<Tensor> {
        binsparse::open(self.folder.join(name))
    }

    fn in_memory(&self, name: &str) -> Result<Tensor> {
        let tensor = self.open(name)?;
        let parts = tensor
            .arrays()?
            .into_iter()
            .map(|array| Ok((array.name, Part::new(array.dtype, array.data)?)));
        Tensor::from_parts(tensor.descriptor().clone(), parts.collect::<Result<Vec<_>>>()?)
    }

    /// Prints the least time of `run`, and gives its last result if the job is wanted.
    fn time<T>(&self, job: &str, run: impl Fn() -> Result<T>) -> Result<Option<T>> {
        let (mut least, mut last) = (f64::INFINITY, None);
        for _ in (0..7).filter(|_| job.contains(&self.filter)) {
            drop(last.take());
            let start = Instant::now();
            last = Some(run()?);
            least = least.min(start.elapsed().as_secs_f64() * 1e3);
        }
        Ok(last.inspect(|_| println!("{job:28} {least:9.1} ms")))
    }

    /// Times a job whose result must be the matrix `name`.
    fn checked(&self, job: &str, name: &str, run: impl Fn() -> Result<Tensor>) -> Result<()> {
        if let Some(result) = self.time(job, run)? {
            let expected = self.open(&format!("{name}.checksum.npy"))?.to_ndarray::<f64>()?.sum();
            assert!((checksum(&result)? / expected - 1.0).abs() < 1e-7, "{job}");
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1).filter(|argument| argument != "--bench");
    let folder = arguments.next().expect("usage: cpu FOLDER [FILTER]").into();
    let bench = Bench { folder, filter: arguments.next().unwrap_or_default() };
    let dense = |tensor: &Tensor| Tensor::from_dense(tensor.to_dense(&Device::Cpu)?);
    for name in ["bsr_16x16", "bsr_3x3", "csr_1", "csr_10", "csc_1", "coo_1", "gcxs_1"] {
        let tensor = bench.in_memory(&format!("{name}.h5"))?;
        bench.checked(&format!("{name} to dense"), name, || dense(&tensor))?;
    }
    bench.checked("gzip read", "bsr_16x16", || bench.in_memory("bsr_16x16.gzip.h5"))?;
    bench.checked("mmread", "csr_1", || bench.open("csr_1.mtx"))?;
    let csr = bench.in_memory("csr_1.h5")?;
    for (job, format) in [("tocsc", "CSC"), ("tobsr", "bsr:2x2")] {
        let options = EncodeOptions::from(format.parse::<binsparse::Format>()?);
        bench.checked(job, "csr_1", || csr.encode(&options))?;
    }
    let file = bench.open("csr_10.h5")?;
    bench.checked("csr_10 file to dense", "csr_10", || dense(&file))?;
    bench.time("csr_10 file, 1/16 window", || dense(&file.slice([Span::from(4096..5120)])?))?;
    let rows: Vec<u64> = (0..1024).map(|k| k * 7919 % 16384).collect();
    let (every_150th, held) = ([Span::from(..).with_step(150)], bench.in_memory("csr_10.h5")?);
    bench.time("csr_10, every 150th row", || dense(&held.slice(every_150th)?))?;
    bench.time("csr_10, 1024 listed rows", || dense(&held.take(0, &rows)?))?;
    bench.time("csr_10 file, 1024 listed rows", || dense(&file.take(0, &rows)?))?;
    drop(held);
    let (indices, one_core) =
        (bench.in_memory("csr_10.h5")?, rayon::ThreadPoolBuilder::new().num_threads(1).build());
    let one_core = one_core.expect("a thread");
    bench.time("csr_10 validate, one core", || one_core.install(|| indices.validate()))?;
    bench.time("csr_10 file validate, one core", || one_core.install(|| file.validate()))?;
    let matrix = dense(&bench.open("csc_1.h5")?.permute([1, 0])?)?;
    bench.checked("dense transpose", "csc_1", || dense(&matrix.permute([1, 0])?))?;
    let layer = dense(&bench.open("csr_10.h5")?.slice([0..14336, 0..4096])?)?;
    for codes in [Codes::Q4S, Codes::Q4_0, Codes::Q4_1, Codes::Nvfp4, Codes::Nf4] {
        let quantize = || dense(&layer.quantize(Scheme::new(codes))?);
        if let Some(packed) = bench.time(&format!("layer to {codes}"), quantize)? {
            bench.time(&format!("layer from {codes}"), || dense(&packed.astype(DType::F32)?))?;
        }
    }
    let (blocks, scheme) =
        (bench.in_memory("bsr_16x16.h5")?, Scheme::new(Codes::Q4S).with_block([32]));
    if let Some(codes) =
        bench.time("bsr_16x16 to q4s", || dense(&blocks.quantize(scheme.clone())?))?
    {
        bench.time("q4s to float32", || dense(&codes.astype(DType::F32)?))?;
        bench.time("q4s transpose", || dense(&codes.permute([1, 0])?))?;
    }
    Ok(())
}
