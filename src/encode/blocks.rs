//! From sorted entries to the dense blocks under the last sparse level.

use std::borrow::Cow;

use super::entries::Elements;
use crate::{
    Buffer, Descriptor, Error, Result,
    format::bits,
    layout::{Columns, Points, count, whole},
    storage::{
        keys::Keys,
        sort::{Entry, cut},
    },
    system::{memory, parallel},
};

/// The entries that one thread takes at a time, unless a block has more.
const PIECE: usize = 1 << 15;

pub(super) struct Blocks<'a, E: Entry> {
    /// An entry of each block, in order. A dense layout is one block.
    pub heads: Cow<'a, [E]>,
    /// The entries of whole blocks, with the number of those.
    pieces: Vec<(&'a [E], usize)>,
    coding: &'a Keys,
    /// The elements of a block.
    size: u64,
}

/// Cuts sorted entries into parts of so many `blocks`, or of one if that is 0. There is one part at least.
pub(super) fn at_most<'a, E: Entry>(
    mut entries: &'a [E],
    keys: &Keys,
    blocks: u64,
) -> Vec<&'a [E]> {
    let (block, mut parts) = (|entry: &E| entry.key() >> keys.offset_bits, Vec::new());
    while entries.len() as u64 > blocks.max(1) {
        let part = entries.chunk_by(|a, b| block(a) == block(b)).take(blocks.max(1) as usize);
        parts.extend(entries.split_off(..part.map(<[E]>::len).sum::<usize>()));
    }
    parts.extend((parts.is_empty() || !entries.is_empty()).then_some(entries));
    parts
}

impl<'a, E: Entry> Blocks<'a, E> {
    pub fn new(all: &'a [E], coding: &'a Keys, target: &Descriptor) -> Result<Self> {
        let (tail, shift) = (target.tail_start(), coding.offset_bits);
        let block = move |entry: &E| entry.key() >> shift;
        let (mut entries, mut pieces) = (all, Vec::new());
        while let Some(last) = entries.get(PIECE).or(entries.last()).map(block) {
            let (piece, rest) = entries.split_at(entries.partition_point(|e| block(e) <= last));
            pieces.push((piece, piece.len()));
            entries = rest;
        }
        parallel::for_each(pieces.iter_mut().filter(|_| shift > 0), |(piece, blocks)| {
            *blocks -= piece.windows(2).filter(|pair| block(&pair[0]) == block(&pair[1])).count();
        });
        let counts = || pieces.iter().map(|(_, blocks)| *blocks);
        let len = if tail == 0 { 1 } else { counts().sum::<usize>() };
        let size = count(&target.storage_shape[tail..]) as u64;
        if u128::from(size) * len as u128 >= 1 << 59 {
            return Err(Error::too_large(format!("no memory holds {len} blocks of {size} values")));
        }
        let mut heads = Cow::Borrowed(all);
        if len != all.len() {
            let mut found = memory::zeroed::<E>(len as u64, "the blocks")?;
            let parts = cut(&mut found, counts()).into_iter().zip(&pieces);
            parallel::for_each(parts, |(out, (piece, _))| {
                each_entry(piece, shift, move |place, entry| out[place] = entry);
            });
            heads = found.into();
        }
        Ok(Self { heads, pieces, coding, size })
    }

    pub fn positions(&self) -> u64 {
        self.heads.len() as u64 * self.size
    }

    /// The blocks' coordinates along the dimensions of the sparse levels and above.
    pub fn coordinates(&self, target: &Descriptor) -> Columns {
        let column =
            |dim| self.heads.iter().map(|head| self.coding.coordinate(head.key(), dim)).collect();
        (0..target.tail_start()).map(column).collect()
    }

    /// Writes each entry to its block, in elements of `width` bits, which are whole bytes.
    fn scatter(&self, out: &mut [u8], width: usize) {
        let (shift, each) = (self.coding.offset_bits, self.size as usize);
        let parts = cut(out, self.pieces.iter().map(|(_, blocks)| blocks * each * width / 8));
        parallel::for_each(parts.into_iter().zip(&self.pieces), |(out, (piece, _))| {
            bits::with_bytes!(width, N => place::<E, N>(out, piece, shift, each));
        });
    }

    /// The array `values`: entries, the fill between them, and zeros as padding.
    pub fn values(&self, source: &Elements, target: &Descriptor) -> Result<Buffer> {
        let (dtype, len) = (target.value_type, self.positions());
        // Threads cannot share a byte, so packed values get one each at first.
        let width = dtype.bits().max(8);
        let values = Buffer::build(len * width as u64 / 8, "the stored values", |out| {
            match source.fill {
                0 => {}
                fill if target.slice.is_none() && target.structure.is_none() => {
                    parallel::for_each(out.chunks_mut(1 << 20), |part| {
                        bits::fill(part, fill, width)
                    });
                }
                _ => self.fill_around_padding(out, width, source, target),
            }
            self.scatter(out, width);
            Ok(())
        })?;
        if !dtype.is_packed() {
            return Ok(values);
        }
        Buffer::build(dtype.bytes(len as usize) as u64, "the packed values", |out| {
            let each = 8 / dtype.bits();
            let parts = out.chunks_mut(PIECE).zip(values.chunks(PIECE * each));
            parallel::for_each(parts, |(out, codes)| {
                for (byte, codes) in out.iter_mut().zip(codes.chunks(each)) {
                    *byte = codes.iter().rfold(0, |byte, code| byte << dtype.bits() | code);
                }
            });
            Ok(())
        })
    }

    fn fill_around_padding(&self, out: &mut [u8], width: usize, from: &Elements, to: &Descriptor) {
        let blocks = self.coordinates(to);
        let (tail, bytes) = (whole(&to.storage_shape[to.tail_start()..]), width / 8);
        parallel::for_each(out.chunks_mut(PIECE * bytes).enumerate(), |(piece, out)| {
            let elements = (piece * PIECE..).take(out.len() / bytes).collect();
            from.layout.locate(Points::of_blocks(&blocks, &tail, elements), &mut |found| {
                for (k, position) in found.sources.iter().enumerate() {
                    let at = |axis: usize| found.columns[axis][k];
                    if to.structure.is_none_or(|structure| structure.stores(at(0), at(1))) {
                        bits::set(out, width, position % PIECE, from.fill);
                    }
                }
                true
            });
        });
    }
}

#[inline(never)]
fn place<E: Entry, const N: usize>(out: &mut [u8], piece: &[E], shift: u32, each: usize) {
    let out = out.as_chunks_mut::<N>().0;
    let bytes = |value: u128| std::array::from_fn(|k| value.to_le_bytes()[k]);
    if shift == 0 {
        return out.iter_mut().zip(piece).for_each(|(out, e)| *out = bytes(e.value()));
    }
    each_entry(piece, shift, |block, entry| {
        out[block * each + (entry.key() % (1 << shift)) as usize] = bytes(entry.value());
    });
}

/// Visits the entries of a piece, each with its block's place in the piece.
#[inline(always)]
fn each_entry<E: Entry>(piece: &[E], shift: u32, mut visit: impl FnMut(usize, E)) {
    let (mut place, mut last) = (0, piece[0].key() >> shift);
    for &entry in piece {
        place += usize::from(entry.key() >> shift != last);
        last = entry.key() >> shift;
        visit(place, entry);
    }
}
