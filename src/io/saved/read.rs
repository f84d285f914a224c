//! Reads what SciPy and PyData/Sparse have saved.

use crate::storage::import::{
    integer, invalid,
    parts::{self, Part},
    reorder::reorder,
};
use crate::{
    Descriptor, Result,
    format::{bits, diagnostic::shortened},
    io::{npy::Npy, npz::Npz},
    storage::Contents,
    system::memory,
};

pub(in crate::io) fn open(archive: Npz) -> Result<Contents> {
    let mut saved = Saved(archive);
    let shape: Vec<u64> = saved.axes("shape")?;
    // Only PyData/Sparse saves a fill, and it may leave the format out.
    let format = match (saved.0.has("fill_value"), saved.0.has("coords")) {
        (true, true) => "coo".into(),
        (true, false) => "gcxs".into(),
        (false, _) => saved.member("format")?.text()?,
    };
    match &*format {
        "csr" => {
            parts::csr(&shape, saved.part("indptr")?, saved.part("indices")?, saved.part("data")?)
        }
        "csc" => {
            parts::csc(&shape, saved.part("indptr")?, saved.part("indices")?, saved.part("data")?)
        }
        "bsr" => {
            let (values, [_, height, width]) = saved.row_major("data")?;
            let (pointers, indices) = (saved.part("indptr")?, saved.part("indices")?);
            parts::bsr(&shape, [height, width], pointers, indices, values)
        }
        "coo" => {
            parts::coo(&shape, saved.coordinates(shape.len())?, saved.part("data")?, saved.fill()?)
        }
        "gcxs" if shape.len() < 2 => {
            let indices = shape.iter().map(|_| saved.part("indices")).collect::<Result<_>>()?;
            parts::coo(&shape, indices, saved.part("data")?, saved.fill()?)
        }
        "gcxs" => {
            let axes = saved.axes("compressed_axes")?;
            let (pointers, indices) = (saved.part("indptr")?, saved.part("indices")?);
            parts::gcxs(&shape, &axes, pointers, indices, saved.part("data")?, saved.fill()?)
        }
        "dia" => diagonals(&shape, saved.part("offsets")?, saved.row_major("data")?),
        other => Err(invalid(format!(
            "the format {:?} is none of csr, csc, bsr, coo, dia and gcxs",
            shortened(other)
        ))),
    }
}

struct Saved(Npz);

impl Saved {
    fn member(&mut self, name: &str) -> Result<Npy> {
        match self.0.has(name) {
            true => self.0.member(name),
            false => Err(invalid(format!("the saved sparse array has no entry {name:?}"))),
        }
    }

    /// An array of rank `N` in C order, and its shape.
    fn row_major<const N: usize>(&mut self, name: &str) -> Result<(Part, [u64; N])> {
        let member = self.member(name)?;
        let shape = <[u64; N]>::try_from(&member.shape[..])
            .map_err(|_| invalid(format!("{name:?} is not {N}-D: {:?}", member.shape)))?;
        let part = Part::lazy(&member)?;
        if !member.fortran || N < 2 {
            return Ok((part, shape));
        }
        let reversed = |mut position: usize| {
            shape.iter().rev().fold(0, |source, &extent| {
                let coordinate = position % extent as usize;
                position /= extent as usize;
                source * extent as usize + coordinate
            })
        };
        let bytes =
            reorder(&part.array.read_all()?, part.dtype.bits(), part.len() as usize, reversed)?;
        Ok((Part::shared(part.dtype, bytes), shape))
    }

    fn part(&mut self, name: &str) -> Result<Part> {
        self.row_major::<1>(name).map(|(part, _)| part)
    }

    /// A list with at most one entry for each dimension.
    fn axes<T: TryFrom<i128>>(&mut self, name: &str) -> Result<Vec<T>> {
        let (part, most) = (self.part(name)?, Descriptor::MAX_RANK as u64);
        let fault = || invalid(format!("{name:?} is not up to {most} integers of 0 or more"));
        // NumPy gives an empty tuple the type `float64`.
        if part.len() > most || part.len() > 0 && !part.dtype.is_index() {
            return Err(fault());
        }
        let bytes = part.array.read_all()?;
        let entry = |k| integer(&bytes, part.dtype, k).try_into().map_err(|_| fault());
        (0..part.len() as usize).map(entry).collect()
    }

    fn coordinates(&mut self, rank: usize) -> Result<Vec<Part>> {
        if !self.0.has("coords") {
            return Ok(vec![self.part("row")?, self.part("col")?]);
        }
        let (all, [rows, count]) = self.row_major("coords")?;
        if rows != rank as u64 {
            return Err(invalid(format!("\"coords\" has {rows} rows for {rank} dimensions")));
        }
        let (bytes, start) =
            (all.array.read_all()?, |k: usize| all.dtype.bytes(k * count as usize));
        Ok((0..rank)
            .map(|k| Part::shared(all.dtype, bytes.slice(start(k)..start(k + 1))))
            .collect())
    }

    /// The fill, unless it is the zero that goes without saying.
    fn fill(&mut self) -> Result<Option<Part>> {
        if !self.0.has("fill_value") {
            return Ok(None);
        }
        let (fill, []) = self.row_major("fill_value")?;
        let bytes = fill.array.read_all()?;
        Ok(bytes.iter().any(|&byte| byte != 0).then(|| Part::shared(fill.dtype, bytes)))
    }
}

/// SciPy's DIA: `data[k, j]` is at row `j - offsets[k]` of column `j`. Its zeros only fill up
/// the diagonals, and SciPy's own conversions leave them out too.
fn diagonals(shape: &[u64], offsets: Part, data: (Part, [u64; 2])) -> Result<Contents> {
    let (values, [count, length]) = data;
    let (&[rows, columns], true) = (shape, offsets.len() == count && offsets.dtype.is_index())
    else {
        return Err(invalid("DIA needs a matrix, and an integer offset for each row of \"data\""));
    };
    let (starts, bytes, width) =
        (offsets.array.read_all()?, values.array.read_all()?, values.dtype.bits());
    let (starts, bytes, length) = (&*starts, &*bytes, length as usize);
    let place = |position: usize| {
        let column = (position % length) as u64;
        let row = i128::from(column) - integer(starts, offsets.dtype, position / length);
        [u64::try_from(row).unwrap_or(u64::MAX), column]
    };
    let is_entry = |&position: &usize| {
        let [row, column] = place(position);
        row < rows && column < columns && bits::get(bytes, width, position) != 0
    };
    let entries = || (0..values.len() as usize).filter(is_entry);
    let mut kept =
        memory::zeroed::<usize>(entries().count() as u64, "the entries of a DIA matrix")?;
    kept.iter_mut().zip(entries()).for_each(|(slot, position)| *slot = position);
    let coordinate = |axis: usize| {
        let mut all = memory::zeroed::<u64>(kept.len() as u64, "the entries of a DIA matrix")?;
        all.iter_mut().zip(&kept).for_each(|(slot, &position)| *slot = place(position)[axis]);
        Result::<Part>::Ok(all.into())
    };
    let values = Part::shared(values.dtype, reorder(bytes, width, kept.len(), |k| kept[k])?);
    parts::coo(shape, vec![coordinate(0)?, coordinate(1)?], values, None)
}
