//! Matrix Market files as other programs write them.

use std::{fs, io::Write};

use tempfile::tempdir;

use crate::{DType, Result, SaveOptions, Tensor};

fn open(bytes: impl AsRef<[u8]>) -> Result<Tensor> {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("input"), bytes).unwrap();
    crate::open(folder.path().join("input"))
}

fn market(kind: &str, body: &str) -> Result<Tensor> {
    open(format!("%%MatrixMarket matrix {kind}\n{body}"))
}

fn integers(tensor: Result<Tensor>) -> Vec<i64> {
    tensor.unwrap().astype(DType::I64).unwrap().to_ndarray().unwrap().iter().copied().collect()
}

fn written(tensor: &Tensor) -> String {
    let folder = tempdir().unwrap();
    tensor.save(folder.path().join("a.mtx"), &SaveOptions::new()).unwrap();
    fs::read_to_string(folder.path().join("a.mtx")).unwrap()
}

#[test]
fn an_entry_and_its_mirror_are_refused() {
    for (kind, below, above) in [
        ("real symmetric", "5", "5"),
        ("integer skew-symmetric", "5", "-5"),
        ("complex hermitian", "5 1", "5 -1"),
    ] {
        // The filler puts the two in different pieces of the text.
        let filler = format!("3 1 {below}\n").repeat(50_000);
        let body = format!("3 3 50002\n2 1 {below}\n{filler}1 2 {above}\n");
        let refusal = market(&format!("coordinate {kind}"), &body).unwrap_err().to_string();
        assert!(
            refusal.contains("both (1, 2) and (2, 1)") && refusal.contains("`general`"),
            "{refusal}"
        );
    }
    let one_side = "3 3 6\n1 2 5\n1 2 1\n3 1 2\n3 1 2\n3 3 1\n3 3 1\n";
    assert_eq!(
        integers(market("coordinate integer symmetric", one_side)),
        [0, 6, 4, 6, 0, 0, 4, 0, 2]
    );
    assert_eq!(integers(market("coordinate pattern symmetric", "2 2 2\n1 2\n2 1\n")), [0, 1, 1, 0]);
}

#[test]
fn an_integer_may_be_spelt_as_a_float_and_stays_exact() {
    let read = |word: &str| market("array integer general", &format!("1 1\n{word}\n"));
    for (word, number) in [
        ("7.0", 7),
        ("1e+05", 100_000),
        ("-1.25D2", -125),
        ("+3.", 3),
        ("1200e-2", 12),
        ("-0.0", 0),
        (".5E1", 5),
        ("9007199254740993.000", (1 << 53) + 1),
    ] {
        assert_eq!(integers(read(word)), [number], "{word}");
    }
    for word in [
        "2.5",
        "1e-1",
        "1e19",
        "1e999999999",
        "1.0000000000000000001",
        ".",
        "-",
        "e5",
        "1e",
        ".-1e2",
        "nan",
    ] {
        assert!(read(word).unwrap_err().to_string().contains("line 3"), "{word}");
    }
    assert_eq!(integers(market("coordinate integer general", "1 2 1\n1.0 2e+00 4\n")), [0, 4]);
}

#[test]
fn a_pattern_may_have_a_column_of_weights() {
    let pattern = |body| market("coordinate pattern general", body);
    assert_eq!(integers(pattern("2 2 3\n1 1 1\n1 2\n2 2 0.5 \n")), [1, 1, 0, 1]);
    assert!(pattern("2 2 1\n1 1 1 1\n").is_err() && pattern("2 2 1\n1 1 x\n").is_err());
}

#[test]
fn an_index_of_zero_gets_its_likely_cause() {
    let refusal =
        |line| market("coordinate real general", &format!("2 2 1\n{line}\n")).unwrap_err();
    assert!(
        refusal("0 1 5").to_string().contains("add 1")
            && refusal("1 0 5").to_string().contains("add 1")
    );
    assert!(!refusal("3 1 5").to_string().contains("add 1"));
}

#[test]
fn a_fault_at_the_end_of_the_first_line_is_shown() {
    let refusal =
        market("coordinate integer skew-symmetric sorted", "1 1 0\n").unwrap_err().to_string();
    assert!(refusal.contains("three words") && refusal.contains("sorted"), "{refusal}");
}

#[test]
fn bzip2_is_read_in_any_number_of_streams() {
    let pack = |text: &[u8]| {
        let mut packer = bzip2::write::BzEncoder::new(Vec::new(), bzip2::Compression::best());
        packer.write_all(text).and_then(|()| packer.finish()).unwrap()
    };
    let header = pack(b"%%MatrixMarket matrix array integer general\n200000 1\n");
    let whole = [header, pack("7\n".repeat(200_000).as_bytes())].concat();
    assert!(integers(open(&whole)) == [7; 200_000]);
    assert!(open(&whole[..whole.len() - 8]).unwrap_err().to_string().contains("container-damaged"));
    let tar = [&[b'a'; 257][..], b"ustar"].concat();
    assert!(open(pack(&tar)).unwrap_err().to_string().contains("tar archive"));
}

#[test]
fn the_type_that_graphblas_names_is_written_only_while_it_is_true() {
    let typed = |name: &str, field: &str, entries: &str| {
        let body = format!("%%GraphBLAS {name}\n% note\n1 1 2\n{entries}");
        market(&format!("coordinate {field} general"), &body).unwrap()
    };
    let keeps = |tensor: &Tensor, dtype| {
        let text = written(&tensor.astype(dtype).unwrap());
        assert!(text.contains("\n% note\n"), "{text}");
        text.contains("GraphBLAS")
    };
    let small = typed("type int8_t", "integer", "1 1 1\n1 1 2\n");
    assert!(keeps(&small, DType::I64) && keeps(&small, DType::I8));
    assert!(!keeps(&small, DType::F32) && !keeps(&small, DType::I16));
    assert!(!keeps(&typed("type int8_t", "integer", "1 1 100\n1 1 100\n"), DType::I64));
    let single = typed("GrB_FP32", "real", "1 1 0.1\n1 1 2\n");
    assert!(keeps(&single, DType::F64) && !keeps(&single, DType::I32));
}

#[test]
fn bare_nan_in_a_users_key_survives() {
    let keys = "%binsparse-keys {\"loss\":[NaN, -Infinity]}\n";
    let tensor = market("array real general", &format!("{keys}1 1\n2\n")).unwrap();
    assert_eq!(tensor.descriptor().user_keys["loss"][0], "NaN");
    assert!(written(&tensor).contains(keys));
}
