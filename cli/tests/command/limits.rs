//! The command on hostile files and a hostile system. The cases rest on a Unix shell's `ulimit`.

use std::{
    fs,
    io::Write,
    path::PathBuf,
    process::{Command, Output},
};

use binsparse::{DType, Descriptor, Level, Tensor, ndarray};
use flate2::{Compression, write::GzEncoder};
use serde_json::{Value, json};
use tempfile::TempDir;

const FOUR_GIB: &str = "ulimit -v 4194304";
const VAST: u64 = 1 << 31;
/// Sets the terminal's title, starts a control sequence, and reverses the text that follows.
const HOSTILE: &str = "\u{1b}]0;title\u{7}\u{9b}2J\u{202e}";

/// A folder in which the command runs.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    fn edit(&self, name: &str, change: impl FnOnce(&mut Value)) {
        let mut json = serde_json::from_slice(&fs::read(self.path(name)).unwrap()).unwrap();
        change(&mut json);
        self.write(name, json.to_string());
    }

    /// Saves a vector of bytes.
    fn save(&self, name: &str, values: Vec<u8>) {
        let tensor = Tensor::from_ndarray(ndarray::Array1::from(values)).unwrap();
        tensor.save(self.path(name), &Default::default()).unwrap();
    }

    fn command(&self, setup: &str, line: &str) -> Command {
        let mut shell = Command::new("sh");
        shell.args([
            "-c",
            &format!("{setup}\nexec \"$0\" \"$@\""),
            env!("CARGO_BIN_EXE_binsparse"),
        ]);
        // Each thread takes address space.
        shell.args(line.split(' ')).env("RAYON_NUM_THREADS", "2").current_dir(&self.0);
        shell
    }

    fn run(&self, setup: &str, line: &str) -> Output {
        self.command(setup, line).output().unwrap()
    }

    #[track_caller]
    fn passes(&self, line: &str) {
        ends(self.run(FOUR_GIB, line), 0, "");
    }

    #[track_caller]
    fn refuses(&self, line: &str, cause: &str) {
        ends(self.run(FOUR_GIB, line), 1, cause);
    }
}

#[track_caller]
fn ends(output: Output, status: i32, cause: &str) {
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(status), "{message}");
    assert!(message.contains(cause), "{cause:?} is not in: {message}");
}

fn container(mut keys: Value, arrays: Value) -> String {
    keys["version"] = json!("0.1.0");
    json!({"binsparse": keys, "arrays": arrays}).to_string()
}

fn levels(kinds: &[(&str, u64)]) -> Value {
    let nest = |inner, (kind, rank): &_| json!({"level_desc": kind, "rank": rank, "level": inner});
    json!({"level": kinds.iter().rfold(json!({"level_desc": "element"}), nest)})
}

fn one_entry(side: u64) -> String {
    format!("%%MatrixMarket matrix coordinate real general\n{side} {side} 1\n1 1 1\n")
}

fn npy(descr: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({shape})}}\n");
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data]
        .concat()
}

fn npz(members: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    for (name, bytes) in members {
        archive.start_file(*name, zip::write::SimpleFileOptions::default()).unwrap();
        archive.write_all(bytes).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::best());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn vector(len: u64) -> String {
    Descriptor::named("DVEC", vec![len], DType::U8, len).unwrap().to_text()
}

fn npy_text(text: &str) -> Vec<u8> {
    npy(&format!("|S{}", text.len()), "", text.as_bytes())
}

#[test]
fn a_small_file_that_declares_vast_arrays_is_refused() {
    let (folder, len) = (Folder::new(), 1_u64 << 40);
    folder.write("a.npy", npy("<f8", &format!("{len},"), &[0; 8]));
    let text = format!("%%MatrixMarket matrix coordinate real general\n{len} {len} {len}\n1 1 1\n");
    folder.write("a.mtx", &text);
    folder.write("a.mtx.gz", gzip(text.as_bytes()));
    folder.save("a.zarr", vec![1]);
    folder.edit("a.zarr/values/zarr.json", |array| array["shape"] = json!([len]));
    let file = rust_hdf5::H5File::create(folder.path("a.h5")).unwrap();
    file.root_group().set_attr_string("binsparse", &vector(len)).unwrap();
    file.new_dataset::<u8>()
        .shape([1 << 40])
        .chunk(&[1 << 20])
        .resizable()
        .create("values")
        .unwrap();
    file.close().unwrap();
    for (name, cause) in [
        ("a.npy", "do not fit the shape"),
        ("a.mtx", "ends after 1 of"),
        ("a.mtx.gz", "too many for"),
        ("a.zarr", "in a container of only"),
        ("a.h5", "declares 1.0 TiB"),
    ] {
        folder.refuses(&format!("validate {name}"), cause);
        folder.refuses(&format!("load {name}"), cause);
    }
}

#[test]
fn chunks_that_were_never_written_make_no_long_check() {
    let (folder, len) = (Folder::new(), 1 << 26);
    let unwritten = |mut descriptor: Descriptor, length: &dyn Fn(&str) -> u64| {
        descriptor.index_types.iter_mut().for_each(|(_, dtype)| *dtype = DType::U8);
        let file = rust_hdf5::H5File::create(folder.path("a.h5")).unwrap();
        file.root_group().set_attr_string("binsparse", &descriptor.to_text()).unwrap();
        for (name, _) in descriptor.array_types() {
            let dataset = file.new_dataset::<u8>().shape([length(&name)]);
            dataset.chunk(&[1 << 20]).resizable().create(&name).unwrap();
        }
        file.close().unwrap();
    };
    let many = 1 << 30;
    unwritten(Descriptor::new(vec![9; 32], vec![Level::Sparse(32)], DType::U8, many), &|_| many);
    folder.refuses("validate a.h5", "the tensor declares 33.0 GiB");

    let (shape, levels) = ([&[len][..], &[1; 31]].concat(), [Level::Dense(31), Level::Sparse(1)]);
    let pointers = |name: &str| if name == "pointers_to_31" { len + 1 } else { 0 };
    unwritten(Descriptor::new(shape, levels.into(), DType::U8, 0), &pointers);
    folder.passes("validate a.h5");
}

#[test]
fn a_vast_result_is_refused_before_any_work() {
    let folder = Folder::new();
    folder.write("a.mtx", one_entry(VAST));
    for (options, cause) in [
        ("", "of memory"),
        (" --quantize q4s", "of memory"),
        (" --quantize q2s --block 1", "of memory"),
        (
            " --expand 4611686018427387904,4611686018427387904,2147483648,2147483648 --quantize q8s --block 1",
            "of memory",
        ),
        (" -o out.npy", "its disk has"),
        (" -o out.h5 --quantize q4s --block 32", "its disk has"),
    ] {
        folder.refuses(&format!("load a.mtx{options}"), cause);
        // A GPU's driver takes more address space than the cap leaves.
        #[cfg(feature = "cubecl")]
        ends(folder.run("", &format!("load a.mtx --device gpu{options}")), 1, " needs ");
    }
    folder.refuses("convert a.mtx out.h5 --format DMATR", "its disk has");
    folder.refuses("convert a.mtx out.h5 --format CSR", "`pointers_to_1` needs");
    // This one fits most machines, but not the cap.
    folder.write("a.mtx", one_entry(1 << 16));
    folder.refuses("load a.mtx --quantize q8s", "the quantized tensor needs 4.0 GiB");
    assert_eq!(fs::read_dir(&folder.0).unwrap().count(), 1);
}

#[test]
fn decompression_bombs_are_refused() {
    let folder = Folder::new();
    // Gzip members can follow one another: these hold 8 GiB.
    let bomb = |byte: u8| gzip(&vec![byte; 1 << 20]).repeat(8 << 10);
    for (head, byte) in [(&one_entry(2)[..], b'\n'), (&one_entry(2), b' '), ("%", b'%')] {
        folder.write("a.mtx.gz", [gzip(head.as_bytes()), bomb(byte)].concat());
        folder.refuses("validate a.mtx.gz", "error[limit]");
    }

    let values = npy("|u1", "4,", &vec![0; 1 << 20]);
    let claimed = values.len() as u32 - (1 << 20) + 4;
    let mut archive = npz(&[("binsparse.npy", npy_text(&vector(4))), ("values.npy", values)]);
    let size = archive.windows(4).rposition(|word| word == b"PK\x01\x02").unwrap() + 24;
    for (claim, cause) in [(claimed, "inflates to more than"), (u32::MAX - 1, "than it can hold")] {
        archive[size..][..4].copy_from_slice(&claim.to_le_bytes());
        folder.write("a.npz", &archive);
        folder.refuses("validate a.npz", cause);
    }

    folder.save("a.zarr", vec![1]);
    folder.passes("convert a.zarr a.zarr --compress 1");
    folder.edit("a.zarr/values/zarr.json", |array| {
        drop(array["codecs"].as_array_mut().unwrap().pop())
    });
    folder.write("a.zarr/values/c/0", bomb(0));
    folder.refuses("validate a.zarr", "bytes to store 1");
}

#[test]
fn one_value_for_vast_blocks_is_checked_without_a_visit_to_each_place() {
    let (folder, side) = (Folder::new(), VAST / 2);
    let block_at = |[row, column]: [u64; 2], structure: &str, value: i8| {
        let keys = json!({
            "format": "custom", "custom": levels(&[("sparse", 2), ("dense", 2)]),
            "shape": [VAST, VAST], "storage_shape": [2, 2, side, side],
            "combine_dims": [[0, 2], [1, 3]], "structure": structure,
            "number_of_stored_values": side * side,
            "data_types": {"indices_0": "uint8", "indices_1": "uint8", "values": "iso[int8]"},
        });
        let arrays = json!({"indices_0": [row], "indices_1": [column], "values": [value]});
        folder.write("a.json", container(keys, arrays));
    };
    for (triangle, inside, outside) in [("lower", [1, 0], [0, 1]), ("upper", [0, 1], [1, 0])] {
        let structure = &format!("skew_symmetric_{triangle}");
        for place in [inside, [1, 1]] {
            block_at(place, structure, 1);
            folder.passes("validate a.json");
            folder.passes("load a.json --slice 1073741822:1073741826,1073741822:1073741826");
            block_at(place, structure, i8::MIN);
            folder.refuses("validate a.json", "structure-negation");
        }
        block_at(outside, structure, 1);
        folder.refuses("validate a.json", "structure-triangle");
    }
}

#[test]
fn a_small_window_across_vast_blocks_or_repeats_is_little_work() {
    let (folder, side) = (Folder::new(), 1_u64 << 61);
    let keys = json!({
        "format": "custom", "custom": levels(&[("sparse", 2), ("dense", 2)]),
        "shape": [2 * side, 8], "storage_shape": [2, 2, side, 4], "combine_dims": [[0, 2], [1, 3]],
        "number_of_stored_values": 0,
        "data_types": {"indices_0": "uint8", "indices_1": "uint8", "values": "int8"},
    });
    folder
        .write("a.json", container(keys, json!({"indices_0": [], "indices_1": [], "values": []})));
    let across = format!("--slice {}:{}", side - 1, side + 1);
    folder.passes(&format!("load a.json {across}"));

    folder.save("a.h5", vec![200, 1, 1]);
    let repeated = format!("--expand {side},3 --permute 1,0 --reshape -1");
    folder.refuses(&format!("load a.h5 {repeated} {across} --dtype int8"), "the value 200");
}

#[test]
fn one_value_for_a_vast_matrix_is_not_written_out() {
    let folder = Folder::new();
    let keys = json!({
        "format": "DMATR", "shape": [VAST, VAST], "number_of_stored_values": VAST * VAST,
        "data_types": {"values": "iso[float32]"},
    });
    folder.write("a.json", container(keys, json!({"values": [1]})));
    folder.passes("convert a.json out.h5");
    folder.refuses("convert a.json out.mtx", "its disk has");
    folder.refuses("convert a.json out.mtx.gz", "its disk has");
    folder.refuses("convert a.json out.h5 --format COO", "of memory");
}

#[test]
fn a_vast_view_that_cuts_repeated_values_is_refused_or_finished_at_once() {
    let folder = Folder::new();
    let two_blocks = |stored: u64, indices: &[u8]| {
        let keys = json!({
            "format": "custom", "custom": levels(&[("sparse", 1), ("dense", 2)]),
            "shape": [1_u64 << 50, 4], "storage_shape": [2, 1_u64 << 50, 255],
            "combine_dims": [[1], [0, 2]], "slice": [[0, 1_u64 << 50], [253, 257]],
            "number_of_stored_values": stored,
            "data_types": {"indices_0": "uint8", "values": "iso[int8]"},
        });
        folder.write("a.json", container(keys, json!({"indices_0": indices, "values": [1]})));
    };
    two_blocks(0, &[]);
    folder.passes("convert a.json out.h5 --format COO");
    folder.passes("inspect a.json --spy out.png");
    two_blocks(255 << 50, &[1]);
    folder.refuses("convert a.json out.h5 --format COO", "of memory");
    folder.refuses("inspect a.json --spy out.png", "too many entries");
    let narrow = "--slice :,1: --expand 7,1125899906842624,3 --reshape=-1,7168 --slice :,:1";
    folder.refuses(&format!("convert a.json out.h5 --format COO {narrow}"), "pieces");
    let rows = format!("{narrow} --slice :140000");
    folder.refuses(&format!("convert a.json out.h5 --format COO {rows}"), "pieces");
    folder.passes(&format!("load a.json -o out.npy {rows}"));
    let loaded = binsparse::open(folder.path("out.npy")).unwrap().to_ndarray::<i8>().unwrap();
    assert!(loaded.iter().copied().eq((0..140_000).map(|row| i8::from(row * 7168 % 3 > 0))));
}

#[test]
fn an_empty_extent_under_a_vast_one_leaves_nothing_to_check() {
    let folder = Folder::new();
    let keys = json!({
        "format": "custom", "custom": levels(&[("dense", 2), ("sparse", 1)]),
        "shape": [i64::MAX, 0, i64::MAX], "number_of_stored_values": 0,
        "data_types": {"pointers_to_2": "uint8", "indices_2": "uint8", "values": "float32"},
    });
    let arrays = json!({"pointers_to_2": [0], "indices_2": [], "values": []});
    folder.write("a.json", container(keys, arrays));
    for line in ["validate a.json", "load a.json --quantize q4s", "convert a.json out.h5"] {
        folder.passes(line);
    }
}

#[test]
fn names_in_a_container_are_not_paths() {
    let folder = Folder::new();
    folder.save("a.bspnpy", vec![1]);
    fs::rename(folder.path("a.bspnpy/values.npy"), folder.path("values.npy")).unwrap();
    folder.edit("a.bspnpy/binsparse.json", |json| {
        json["binsparse"]["data_types"]["../values"] = json!("uint8")
    });
    folder.refuses("load a.bspnpy", "`values` is missing");

    let values = fs::read(folder.path("values.npy")).unwrap();
    folder
        .write("a.npz", npz(&[("binsparse.npy", npy_text(&vector(1))), ("../values.npy", values)]));
    folder.refuses("load a.npz", "`values` is missing");

    folder.save("a.zarr", vec![1]);
    folder.write("0", [2]);
    folder.edit("a.zarr/values/zarr.json", |array| {
        array["chunk_key_encoding"] =
            json!({"name": "default", "configuration": {"separator": "/../../../"}})
    });
    folder.refuses("load a.zarr", "chunk key");
}

#[test]
fn a_named_pipe_in_a_container_is_not_waited_for() {
    let folder = Folder::new();
    for (name, inner) in [("a.bspnpy", "values.npy"), ("a.zarr", "values/c/0")] {
        folder.save(name, vec![1]);
        let setup = format!("rm {name}/{inner} && mkfifo {name}/{inner}");
        ends(folder.run(&setup, &format!("validate {name}")), 1, "it is no file");
    }
}

#[test]
fn text_from_a_file_reaches_the_terminal_escaped() {
    let folder = Folder::new();
    let keys = json!({"format": HOSTILE, HOSTILE: 1, "data_types": {HOSTILE: HOSTILE}});
    folder.write("keys.json", container(keys, json!({})));
    folder.write("syntax.json", format!("{{{HOSTILE}"));
    folder.write("line.mtx", one_entry(2).replace("1 1 1", HOSTILE));
    folder.write("type.npy", npy(HOSTILE, "", &[]));
    let members =
        [("shape", npy("<i8", "0,", &[])), ("data", vec![]), ("format", npy_text(HOSTILE))];
    folder.write("format.npz", npz(&members));
    let named = format!("{HOSTILE}.mtx");
    folder.write(&named, one_entry(2));
    folder.passes(&format!("convert {named} group.h5 --out-group {HOSTILE}"));
    folder.save("codec.zarr", vec![1]);
    folder.edit("codec.zarr/values/zarr.json", |array| array["codecs"][0]["name"] = json!(HOSTILE));
    let absent = format!("{HOSTILE}.h5");
    let names = "keys.json syntax.json line.mtx type.npy format.npz group.h5 codec.zarr".split(' ');
    for name in names.chain([&*named, &absent]) {
        for command in ["validate", "validate --json", "inspect", "load"] {
            let Output { stdout, stderr, .. } = folder.run("", &format!("{command} {name}"));
            let text = String::from_utf8([stdout, stderr].concat()).unwrap();
            let obeyed = |c: char| c != '\n' && c.is_control() || c == '\u{202e}';
            assert!(!text.is_empty() && !text.contains(obeyed), "{command} {name:?}: {text:?}");
        }
    }
}

#[test]
fn a_full_disk_or_a_kill_leaves_the_old_output_whole() {
    // A write past this size kills the process, or fails if the signal is ignored.
    const KILLS: &str = "ulimit -c 0; ulimit -f 64";
    const FAILS: &str = "trap '' XFSZ; ulimit -f 64";
    let folder = Folder::new();
    folder.write("old.mtx", one_entry(2));
    folder.save("new.h5", (0..=255).cycle().take(1 << 20).collect());
    let converts = ["h5", "npz", "zarr", "bspnpy", "json", "mtx"].map(|end| ("convert", "", end));
    let loads = ["npy", "h5", "zarr"].map(|end| ("load", " -o", end));
    let groups = ["h5", "zarr"].map(|end| ("convert", " --out-group /", end));
    for (command, option, extension) in [&converts[..], &loads, &groups].concat() {
        let output = format!("out.{extension}");
        let line = |input| format!("{command} {input}{option} {output}");
        let names = || fs::read_dir(&folder.0).unwrap().count();
        folder.passes(&line("old.mtx"));
        let (before, new) = (names(), line("new.h5 --reshape 1024,1024"));
        ends(folder.run(FAILS, &new), 2, "File too large");
        assert_eq!(names(), before, "{new} leaves a partial file");
        assert_eq!(folder.run(KILLS, &new).status.code(), None, "{new}");
        let kept = binsparse::open(folder.path(&output)).unwrap().to_ndarray::<f64>().unwrap();
        assert_eq!(kept, ndarray::array![[1.0, 0.0], [0.0, 0.0]].into_dyn(), "{new}");
    }
}

#[test]
fn a_closed_pipe_ends_the_command_quietly_and_hides_no_fault() {
    let folder = Folder::new();
    folder.write("a.mtx", one_entry(2));
    folder.write("bad.json", "{}");
    for (line, status) in [
        ("validate a.mtx", 0),
        ("validate --json bad.json", 1),
        ("inspect a.mtx", 0),
        ("load a.mtx", 0),
        ("completions bash", 0),
        ("--help", 0),
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = folder.command("", line).stdout(writer).output().unwrap();
        assert_eq!((output.status.code(), &output.stderr[..]), (Some(status), &[][..]), "{line}");
    }
}
