//! Times the Rust interface for `table.py`, which sends each job as a line of JSON and checks its result.

use std::{io::stdin, time::Instant};

use binsparse::{Codes, Device, EncodeOptions, Format, Part, Result, SaveOptions, Scheme, Tensor};
use serde_json::Value;

fn in_memory(tensor: &Tensor) -> Result<Tensor> {
    let parts = tensor
        .arrays()?
        .into_iter()
        .map(|array| Ok((array.name, Part::new(array.dtype, array.data)?)));
    Tensor::from_parts(tensor.descriptor().clone(), parts.collect::<Result<Vec<_>>>()?)
}

/// Does the job once. `jobs.py` says what its keys mean.
fn run(job: &Value, rows: Option<&[u64]>, mut tensor: Tensor) -> Result<Option<Tensor>> {
    if job["operation"] == "validate" {
        return tensor.validate().map(|_| None);
    }
    if job["transpose"] == true {
        tensor = tensor.permute([1, 0])?;
    }
    if let Some(rows) = rows {
        tensor = tensor.take(0, rows)?;
    }
    if let Some(dtype) = job["dtype"].as_str() {
        tensor = tensor.astype(dtype.parse()?)?;
    }
    if let Some(codes) = job["quantize"].as_str() {
        tensor = tensor.quantize(Scheme::new(codes.parse::<Codes>()?))?;
    }
    let format = job["format"].as_str().map(str::parse::<Format>).transpose()?;
    match (job["output"].as_str(), format) {
        (Some(path), format) => {
            let mut options = format.into_iter().fold(SaveOptions::new(), SaveOptions::with_format);
            options.compress = job["compress"].as_u64().map(|level| level as u8);
            tensor.save(path, &options).map(|()| None)
        }
        (None, Some(format)) => tensor.encode(&EncodeOptions::from(format)).map(Some),
        (None, None) => Tensor::from_dense(tensor.to_dense(&Device::Cpu)?).map(Some),
    }
}

fn main() -> Result<()> {
    for line in stdin().lines().map_while(|line| line.ok()) {
        let job: Value = serde_json::from_str(&line).expect("a job");
        let open = || binsparse::open(job["source"].as_str().expect("a path"));
        let held = (job["is_held"] == true).then(|| in_memory(&open()?)).transpose()?;
        let rows = job["rows"].as_array().map(|rows| rows.iter().filter_map(Value::as_u64));
        let rows = rows.map(Vec::from_iter);
        let (mut times, mut result, begun) = (Vec::new(), None, Instant::now());
        while times.len() < 3 || Some(begun.elapsed().as_millis() as u64) < job["budget"].as_u64() {
            drop(result.take());
            _ = job["output"].as_str().map(std::fs::remove_file);
            let start = Instant::now();
            result = run(&job, rows.as_deref(), held.clone().map_or_else(open, Ok)?)?;
            times.push(start.elapsed().as_secs_f64() * 1e3);
        }
        if let Some(result) = result {
            result.save(job["result"].as_str().expect("a path"), &SaveOptions::new())?;
        }
        println!("{}", times.into_iter().fold(f64::INFINITY, f64::min));
    }
    Ok(())
}
