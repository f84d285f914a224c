//! Elements of `bits` bits inside words, low bits first.
//!
//! With 4-bit elements, the words `0x76543210` and `0xfedcba98` hold the numbers 0 to 15 in order.
//! Element 10 is 8 bits into the second word, and the word from element 6 on is `0xdcba9876`.
//!
//! Reads are clamped to the buffer, so a kernel may compute elements that it then leaves out.

use cubecl::prelude::*;

/// The lowest `bits` bits.
pub const fn ones(bits: u32) -> u32 {
    u32::MAX >> (32 - bits)
}

#[cube]
fn word_at(data: &[u32], position: u32, #[comptime] bits: u32) -> u32 {
    data[((position / comptime!(32 / bits)) as usize).min(data.len() - 1)]
}

/// The first bit of element `position` in its word.
#[cube]
pub fn shift_of(position: u32, #[comptime] bits: u32) -> u32 {
    position % comptime!(32 / bits) * bits
}

/// The element at `position`.
#[cube]
pub fn element(data: &[u32], position: u32, #[comptime] bits: u32) -> u32 {
    (word_at(data, position, bits) >> shift_of(position, bits)) & comptime!(ones(bits))
}

/// Element `index` of some words in registers.
#[cube]
pub fn field(words: &Array<u32>, #[comptime] index: u32, #[comptime] bits: u32) -> u32 {
    (words[comptime!((index * bits / 32) as usize)] >> comptime!(index * bits % 32))
        & comptime!(ones(bits))
}

/// One of four words. Taking it by its index would move them from registers to memory.
#[cube]
pub fn pick(words: Vector<u32, Const<4>>, index: u32) -> u32 {
    let odd = index % 2 == 1;
    let low = select(odd, words.extract(1usize), words.extract(0usize));
    select(index < 2, low, select(odd, words.extract(3usize), words.extract(2usize)))
}

/// The word that starts `shift` bits into `low`.
#[cube]
pub fn funnel(low: u32, high: u32, shift: u32) -> u32 {
    (low >> shift) | ((high << 1) << (31 - shift))
}

/// A word of the elements from `position` on.
#[cube]
pub fn word_from(data: &[u32], position: u32, #[comptime] bits: u32) -> u32 {
    let mut word = word_at(data, position, bits);
    if comptime!(bits < 32) {
        let next = word_at(data, position + comptime!(32 / bits), bits);
        word = funnel(word, next, shift_of(position, bits));
    }
    word
}

/// The bits of a word's elements from `first` up to `end`, each clamped to the word.
#[cube]
pub fn mask_between(first: i32, end: i32, #[comptime] bits: u32) -> u32 {
    mask_below(end, bits) & (mask_below(first, bits) ^ 0xffff_ffffu32)
}

#[cube]
fn mask_below(count: i32, #[comptime] bits: u32) -> u32 {
    let width = count.max(0) as u32 * bits;
    select(width >= 32, 0xffff_ffffu32, (1u32 << (width % 32)) - 1)
}

/// The low half of every group of `2 * size` bits.
pub const fn low_halves(size: u32) -> u32 {
    u32::MAX / ((1 << size) + 1)
}

/// The word's elements in the opposite order.
#[cube]
pub fn reversed(word: u32, #[comptime] bits: u32) -> u32 {
    let mut word = word;
    #[unroll]
    for round in 0..comptime!((32 / bits).ilog2()) {
        let size = comptime!(bits << round);
        let low = comptime!(low_halves(size));
        word = ((word >> size) & low) | ((word & low) << size);
    }
    word
}
