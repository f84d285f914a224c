//! The [`Record`]s that have a name: GGUF's. A field's start and steps are in bits.

use crate::{DType::*, Field, Member, Record, Role::*};

type Steps = &'static [(u64, i64)];

/// 16 bytes whose low halves are the first 16 codes, and high halves the rest.
const HALVES: Steps = &[(2, 4), (16, 8)];
/// Twice 32 bytes, each of which has a pair of bits for four codes that are 32 apart.
const QUARTERS: Steps = &[(2, 256), (4, 2), (32, 8)];
/// 32 bytes, each of which has one bit for eight codes that are 32 apart.
const EIGHTHS: Steps = &[(8, 1), (32, 8)];
/// Four times 32 bytes, whose low halves come before their high ones.
const LONG_HALVES: Steps = &[(4, 256), (2, 4), (32, 8)];

/// One `float16` in this role, at this byte.
macro_rules! half {
    ($role:expr, $byte:literal) => {
        Member::new($role, F16, &[Field::new(16, 8 * $byte, &[])])
    };
}

/// A minimum is subtracted, and an offset is added. Adding this to a `float16` turns its sign.
const NEGATED: i32 = 1 << 15;

/// The 12 bytes from byte 4 on, in which `Q4_K` and `Q5_K` keep 8 scales and 8 minimums of 6 bits.
const K_SCALES: Member = Member::new(
    Scales,
    U6,
    &[Field::new(4, 32, &[(2, 64), (4, 8)]), Field::new(2, 36, &[(2, 2), (4, 8)])],
);
const K_MINIMUMS: Member = Member::new(
    Offsets,
    U6,
    &[Field::new(4, 64, &[(2, 36), (4, 8)]), Field::new(2, 68, &[(2, 2), (4, 8)])],
);

/// The codes of `IQ4_NL` and `IQ4_XS`, which lie closer together near 0.
const NONLINEAR: [f32; 16] =
    [-127., -104., -83., -65., -49., -35., -22., -10., 1., 13., 25., 38., 53., 69., 89., 113.];
/// Twice the floats of 4 bits, with no negative zero.
const DOUBLED_E2M1: [f32; 16] =
    [0., 1., 2., 3., 4., 6., 8., 12., 0., -1., -2., -3., -4., -6., -8., -12.];

/// `2^(byte - 128)`: half of a `float8_e8m0`, but with no NaN.
const HALVED_POWERS: [f32; 256] = {
    let (mut table, mut byte) = ([f32::MIN_POSITIVE / 4.0; 256], 1);
    while byte < 256 {
        table[byte] = 2.0 * table[byte - 1];
        byte += 1;
    }
    table
};

/// Half of a `float8_e4m3`, but with no sign, and with 0 for the byte `0x7f`.
const HALVED_E4M3: [f32; 256] = {
    let (mut table, mut byte) = ([0.0; 256], 0);
    while byte < 256 {
        let (exponent, mantissa) = (byte >> 3 & 15, byte & 7);
        let steps = if exponent == 0 { mantissa } else { (8 + mantissa) << (exponent - 1) };
        table[byte] = if byte == 0x7f { 0.0 } else { steps as f32 / 1024.0 };
        byte += 1;
    }
    table
};

impl Record<'static> {
    /// GGUF's `Q4_0`: `(code - 8) * scale`.
    pub const Q4_0: Self = Self {
        elements: 32,
        bytes: 18,
        members: &[
            half!(Scales, 0),
            Member::new(Codes, I4, &[Field::new(4, 16, HALVES)]).with_bias(-8),
        ],
    };

    /// GGUF's `Q4_1`: `code * scale + offset`.
    pub const Q4_1: Self = Self {
        elements: 32,
        bytes: 20,
        members: &[
            half!(Scales, 0),
            half!(Offsets, 2),
            Member::new(Codes, U4, &[Field::new(4, 32, HALVES)]),
        ],
    };

    /// GGUF's `Q5_0`: `(code - 16) * scale`, with the top bits of the codes apart.
    pub const Q5_0: Self = Self {
        elements: 32,
        bytes: 22,
        members: &[
            half!(Scales, 0),
            Member::new(Codes, I5, &[Field::new(4, 48, HALVES), Field::new(1, 16, &[(32, 1)])])
                .with_bias(-16),
        ],
    };

    /// GGUF's `Q5_1`: `code * scale + offset`, with the top bits of the codes apart.
    pub const Q5_1: Self = Self {
        elements: 32,
        bytes: 24,
        members: &[
            half!(Scales, 0),
            half!(Offsets, 2),
            Member::new(Codes, U5, &[Field::new(4, 64, HALVES), Field::new(1, 32, &[(32, 1)])]),
        ],
    };

    /// GGUF's `Q8_0`: `code * scale`.
    pub const Q8_0: Self = Self {
        elements: 32,
        bytes: 34,
        members: &[half!(Scales, 0), Member::new(Codes, I8, &[Field::new(8, 16, &[(32, 8)])])],
    };

    /// GGUF's `Q2_K`: `code * scale - minimum`, where both have 4 bits and a scale of their own.
    pub const Q2_K: Self = Self {
        elements: 256,
        bytes: 84,
        members: &[
            Member::new(Scales, U4, &[Field::new(4, 0, &[(16, 8)])]),
            Member::new(Offsets, U4, &[Field::new(4, 4, &[(16, 8)])]),
            Member::new(Codes, U2, &[Field::new(2, 8 * 16, QUARTERS)]),
            half!(ScaleScales, 80),
            half!(OffsetScales, 82).with_bias(NEGATED),
        ],
    };

    /// GGUF's `Q3_K`: `(code - 4) * scale`, where the scales have 6 bits and a scale of their own.
    pub const Q3_K: Self = Self {
        elements: 256,
        bytes: 110,
        members: &[
            Member::new(Codes, I3, &[Field::new(2, 8 * 32, QUARTERS), Field::new(1, 0, EIGHTHS)])
                .with_bias(-4),
            Member::new(
                Scales,
                I6,
                &[
                    Field::new(4, 8 * 96, &[(2, 4), (8, 8)]),
                    Field::new(2, 8 * 104, &[(4, 2), (4, 8)]),
                ],
            )
            .with_bias(-32),
            half!(ScaleScales, 108),
        ],
    };

    /// GGUF's `Q4_K`: `code * scale - minimum`, where both have 6 bits and a scale of their own.
    pub const Q4_K: Self = Self {
        elements: 256,
        bytes: 144,
        members: &[
            half!(ScaleScales, 0),
            half!(OffsetScales, 2).with_bias(NEGATED),
            K_SCALES,
            K_MINIMUMS,
            Member::new(Codes, U4, &[Field::new(4, 8 * 16, LONG_HALVES)]),
        ],
    };

    /// GGUF's `Q5_K`: `Q4_K` with one more bit in each code.
    pub const Q5_K: Self = Self {
        elements: 256,
        bytes: 176,
        members: &[
            half!(ScaleScales, 0),
            half!(OffsetScales, 2).with_bias(NEGATED),
            K_SCALES,
            K_MINIMUMS,
            Member::new(
                Codes,
                U5,
                &[Field::new(4, 8 * 48, LONG_HALVES), Field::new(1, 8 * 16, EIGHTHS)],
            ),
        ],
    };

    /// GGUF's `Q6_K`: `(code - 32) * scale`, where the scales have 8 bits and a scale of their own.
    pub const Q6_K: Self = Self {
        elements: 256,
        bytes: 210,
        members: &[
            Member::new(
                Codes,
                I6,
                &[Field::new(4, 0, &[(2, 512), (2, 4), (64, 8)]), Field::new(2, 8 * 128, QUARTERS)],
            )
            .with_bias(-32),
            Member::new(Scales, I8, &[Field::new(8, 8 * 192, &[(16, 8)])]),
            half!(ScaleScales, 208),
        ],
    };

    /// GGUF's `IQ4_NL`: `table[code] * scale`.
    pub const IQ4_NL: Self = Self {
        elements: 32,
        bytes: 18,
        members: &[
            half!(Scales, 0),
            Member::new(Codes, U4, &[Field::new(4, 16, HALVES)]).with_table(&NONLINEAR),
        ],
    };

    /// GGUF's `IQ4_XS`: `table[code] * scale`, where the scales have 6 bits and a scale of their own.
    pub const IQ4_XS: Self = Self {
        elements: 256,
        bytes: 136,
        members: &[
            half!(ScaleScales, 0),
            Member::new(Scales, I6, &[Field::new(4, 32, &[(8, 4)]), Field::new(2, 16, &[(8, 2)])])
                .with_bias(-32),
            Member::new(Codes, U4, &[Field::new(4, 64, &[(8, 128), (2, 4), (16, 8)])])
                .with_table(&NONLINEAR),
        ],
    };

    /// GGUF's `TQ2_0`: `(code - 1) * scale`. No type of 2 bits holds -1 to 2, so that is a table.
    pub const TQ2_0: Self = Self {
        elements: 256,
        bytes: 66,
        members: &[
            Member::new(Codes, U2, &[Field::new(2, 0, QUARTERS)]).with_table(&[-1., 0., 1., 2.]),
            half!(Scales, 64),
        ],
    };

    /// GGUF's `MXFP4`: floats of 4 bits times a power of two. Unlike OCP's, it has no -0 and no NaN.
    pub const MXFP4: Self = Self {
        elements: 32,
        bytes: 17,
        members: &[
            Member::new(Scales, U8, &[Field::new(8, 0, &[])]).with_table(&HALVED_POWERS),
            Member::new(Codes, U4, &[Field::new(4, 8, HALVES)]).with_table(&DOUBLED_E2M1),
        ],
    };

    /// The same bytes in OCP's types, which the preset `mxfp4` makes.
    #[cfg(feature = "gguf")]
    pub(crate) const OCP_MXFP4: Self = Self {
        members: &[
            Member::new(Scales, F8E8M0, &[Field::new(8, 0, &[])]),
            Member::new(Codes, F4E2M1, &[Field::new(4, 8, HALVES)]),
        ],
        ..Self::MXFP4
    };

    /// GGUF's `NVFP4`: floats of 4 bits, with a float of 8 bits for each 16.
    pub const NVFP4: Self = Self {
        elements: 64,
        bytes: 36,
        members: &[
            Member::new(Scales, U8, &[Field::new(8, 0, &[(4, 8)])]).with_table(&HALVED_E4M3),
            Member::new(Codes, U4, &[Field::new(4, 32, &[(4, 64), (2, 4), (8, 8)])])
                .with_table(&DOUBLED_E2M1),
        ],
    };
}
