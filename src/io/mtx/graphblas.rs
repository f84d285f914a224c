//! The comment in which GraphBLAS programs name the type of a file's values.

use crate::DType;

/// The type that a line such as `%%GraphBLAS type int8_t` or `%%GraphBLAS GrB_FP32` names.
pub(super) fn named_type(line: &str) -> Option<DType> {
    let line = line.to_ascii_lowercase();
    let words = line.strip_prefix("%%graphblas")?.split_ascii_whitespace();
    match words.skip_while(|&word| word == "type").collect::<Vec<_>>()[..] {
        ["float"] => Some(DType::F32),
        ["double"] => Some(DType::F64),
        ["float", "complex"] | ["gxb_fc32"] => Some(DType::C64),
        ["double", "complex"] | ["gxb_fc64"] => Some(DType::C128),
        [name] => name.trim_start_matches("grb_").trim_end_matches("_t").parse().ok(),
        _ => None,
    }
}

/// The type that Matrix Market values of a `named` type get when they are read.
pub(super) fn read_as(named: DType) -> DType {
    match named {
        DType::C64 | DType::C128 => DType::C128,
        _ if named == DType::Bool || named.is_index() => DType::I64,
        _ => DType::F64,
    }
}
