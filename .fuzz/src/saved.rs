//! Archives as SciPy and PyData/Sparse save them. Their checksums are right whatever they hold.

use std::io::{Cursor, Write};

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use zip::{CompressionMethod, ZipWriter, write::SimpleFileOptions};

use crate::{count, extent};

const INDEX_TYPES: [&str; 6] = ["<i8", "<i4", "<u8", ">i4", "|i1", "<u2"];
const VALUE_TYPES: [&str; 9] = ["<f8", "<f4", "|b1", "|i1", "<i8", ">u2", "<f2", "<c8", ">c16"];
const ODD_TYPES: [&str; 7] = ["|O", "<U0", "|S0", "<U1", "|V0", "<M8[ns]", "<f16"];
const MOST_ELEMENTS: u64 = 256;

struct Archive<'a, 'b> {
    input: &'a mut Unstructured<'b>,
    zip: ZipWriter<Cursor<Vec<u8>>>,
}

/// An archive whose members agree with each other more often than not.
pub fn archive(input: &mut Unstructured) -> Result<Vec<u8>> {
    let format = *input.choose(&["csr", "csc", "bsr", "coo", "dia", "gcxs"])?;
    let rank = if input.ratio(3, 4)? { 2 } else { input.int_in_range(0..=4)? };
    let shape = (0..rank).map(|_| extent(input)).collect::<Result<Vec<_>>>()?;
    let (entries, dtype) = (input.int_in_range(0..=6)?, *input.choose(&VALUE_TYPES)?);
    let (block, axis) = ([extent(input)?, extent(input)?], input.int_in_range(0..=2)?);
    let along = |axis: usize| shape.get(axis).copied().unwrap_or(1);
    let (data, fibres) = match format {
        "bsr" => (vec![entries, block[0], block[1]], along(0).div_ceil(block[0].max(1))),
        "dia" => (vec![entries, block[1]], 0),
        "csc" => (vec![entries], along(1)),
        "gcxs" => (vec![entries], along(axis)),
        _ => (vec![entries], if rank == 1 { 1 } else { along(0) }),
    };
    let mut archive = Archive { input, zip: ZipWriter::new(Cursor::default()) };
    archive.member("format", "|S3", &[], format.as_bytes())?;
    archive.numbers("shape", "<i8", &[rank], |_, k| Ok(shape.get(k as usize).map_or(0, |&n| n)))?;
    archive.numbers("data", dtype, &data, |input, _| input.arbitrary::<i8>().map(|n| n as u64))?;
    if format == "gcxs" || archive.input.ratio(1, 8)? {
        archive.numbers("fill_value", dtype, &[], |input, _| extent(input))?;
    }
    let by_name = rank == 2 && archive.input.arbitrary()?;
    match format {
        "coo" if by_name => {
            archive.indices("row", &[entries]).and_then(|()| archive.indices("col", &[entries]))?
        }
        "coo" => archive.indices("coords", &[rank, entries])?,
        "dia" => archive.indices("offsets", &[entries])?,
        _ => {
            archive.indices("indices", &[entries])?;
            archive.numbers("compressed_axes", "<i8", &[1], |_, _| Ok(axis as u64))?;
            let (dtype, mut pointer) = (archive.input.choose(&INDEX_TYPES)?, 0);
            archive.numbers("indptr", dtype, &[fibres + 1], |input, k| {
                let step = if k == fibres { entries } else { input.int_in_range(0..=3)? };
                pointer = if k == 0 { 0 } else { entries.min(pointer + step) };
                Ok(pointer)
            })?;
        }
    }
    Ok(archive.zip.finish().expect("an archive in memory").into_inner())
}

impl Archive<'_, '_> {
    fn indices(&mut self, name: &str, shape: &[u64]) -> Result<()> {
        let dtype = self.input.choose(&INDEX_TYPES)?;
        self.numbers(name, dtype, shape, |input, _| Ok(extent(input)?.wrapping_sub(1)))
    }

    fn numbers(
        &mut self,
        name: &str,
        mut dtype: &str,
        shape: &[u64],
        mut number: impl FnMut(&mut Unstructured, u64) -> Result<u64>,
    ) -> Result<()> {
        let (mut shape, mut bytes, mut offset) = (shape.to_vec(), Vec::new(), 0);
        match self.input.int_in_range(0..=63)? {
            1 => return Ok(()),
            2 => dtype = self.input.choose(&VALUE_TYPES)?,
            3 => dtype = self.input.choose(&ODD_TYPES)?,
            4 => shape.push(extent(self.input)?),
            5 => shape.iter_mut().try_for_each(|n| extent(self.input).map(|new| *n = new))?,
            6 => offset = self.input.arbitrary()?,
            _ => {}
        }
        let size = dtype[2..].parse().unwrap_or(8);
        for k in 0..count(&shape).min(MOST_ELEMENTS) {
            let number = u128::from(number(self.input, k)?.wrapping_add(offset));
            match dtype.starts_with('>') {
                true => bytes.extend(&number.to_be_bytes()[16 - size..]),
                false => bytes.extend(&number.to_le_bytes()[..size]),
            }
        }
        self.member(name, dtype, &shape, &bytes)
    }

    fn member(&mut self, name: &str, dtype: &str, shape: &[u64], bytes: &[u8]) -> Result<()> {
        let order = self.input.choose(&["False", "True"])?;
        let shape: String = shape.iter().map(|extent| format!("{extent},")).collect();
        let header = format!("{{'descr':'{dtype}','fortran_order':{order},'shape':({shape})}}\n");
        let size = (header.len() as u16).to_le_bytes();
        let deflates = self.input.int_in_range(0..=31)? == 1;
        let method = if deflates { CompressionMethod::Deflated } else { CompressionMethod::Stored };
        let options = SimpleFileOptions::default().compression_method(method);
        self.zip.start_file(format!("{name}.npy"), options).expect("a new name");
        let member = [b"\x93NUMPY\x01\x00", &size[..], header.as_bytes(), bytes].concat();
        self.zip.write_all(&member).expect("an archive in memory");
        Ok(())
    }
}
