//! GGUF's types of tensors, by their numbers.

use crate::{DType, Record};

#[derive(Clone, Copy)]
pub(crate) enum Type {
    Plain(DType),
    Blocks(&'static Record<'static>),
    /// One that does not fit the formula. With its values and bytes in a block, it can be copied.
    Unread(u64, u64),
}

use Type::{Blocks, Plain, Unread};

/// A number that stands twice is read by its first entry, and written from either.
pub(crate) const TYPES: &[(u32, &str, Type)] = &[
    (0, "F32", Plain(DType::F32)),
    (1, "F16", Plain(DType::F16)),
    (2, "Q4_0", Blocks(&Record::Q4_0)),
    (3, "Q4_1", Blocks(&Record::Q4_1)),
    (6, "Q5_0", Blocks(&Record::Q5_0)),
    (7, "Q5_1", Blocks(&Record::Q5_1)),
    (8, "Q8_0", Blocks(&Record::Q8_0)),
    (10, "Q2_K", Blocks(&Record::Q2_K)),
    (11, "Q3_K", Blocks(&Record::Q3_K)),
    (12, "Q4_K", Blocks(&Record::Q4_K)),
    (13, "Q5_K", Blocks(&Record::Q5_K)),
    (14, "Q6_K", Blocks(&Record::Q6_K)),
    (15, "Q8_K", Unread(256, 292)),
    (16, "IQ2_XXS", Unread(256, 66)),
    (17, "IQ2_XS", Unread(256, 74)),
    (18, "IQ3_XXS", Unread(256, 98)),
    (19, "IQ1_S", Unread(256, 50)),
    (20, "IQ4_NL", Blocks(&Record::IQ4_NL)),
    (21, "IQ3_S", Unread(256, 110)),
    (22, "IQ2_S", Unread(256, 82)),
    (23, "IQ4_XS", Blocks(&Record::IQ4_XS)),
    (24, "I8", Plain(DType::I8)),
    (25, "I16", Plain(DType::I16)),
    (26, "I32", Plain(DType::I32)),
    (27, "I64", Plain(DType::I64)),
    (28, "F64", Plain(DType::F64)),
    (29, "IQ1_M", Unread(256, 56)),
    (30, "BF16", Plain(DType::BF16)),
    (34, "TQ1_0", Unread(256, 54)),
    (35, "TQ2_0", Blocks(&Record::TQ2_0)),
    (39, "MXFP4", Blocks(&Record::MXFP4)),
    (39, "MXFP4", Blocks(&Record::OCP_MXFP4)),
    (40, "NVFP4", Blocks(&Record::NVFP4)),
    (41, "Q1_0", Unread(128, 18)),
];

impl Type {
    pub fn of(number: u32) -> Option<(&'static str, Self)> {
        TYPES.iter().find(|entry| entry.0 == number).map(|&(_, name, found)| (name, found))
    }

    /// The values and the bytes of one block.
    pub fn block(self) -> (u64, u64) {
        match self {
            Plain(dtype) => (1, dtype.bytes(1) as u64),
            Blocks(record) => (record.elements, record.bytes),
            Unread(elements, bytes) => (elements, bytes),
        }
    }
}
