use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Duration,
};

use binsparse::{Dense, Device, Error, Number, Result, Tensor};
use binsparse_fixtures::FOLDERS;
use serde::Deserialize;
use serde_json::value::RawValue;
use wait_timeout::ChildExt;

use crate::{
    Status,
    options::{DEVICE_HELP, device_name, parse_device},
    terminal,
};

const TIME_LIMIT: Duration = Duration::from_secs(60);

/// Run the conformance cases, on this program or on another implementation
#[derive(clap::Args)]
#[command(after_help = "\
COMMAND is run as `COMMAND CASE.json OUT.npy` for each case. It must write the dense tensor and exit
with 0, or exit with 1 to refuse the file.

Examples:
  binsparse conformance --device gpu
  binsparse conformance --exec 'python my_reader.py'")]
pub struct Conformance {
    /// A folder of cases, directly or in valid/ and invalid/ [default: the built-in ones]
    dir: Option<PathBuf>,
    #[arg(long, default_value = "auto", value_parser = parse_device, help = DEVICE_HELP)]
    #[arg(conflicts_with = "exec")]
    device: binsparse::DeviceName,
    /// Test this command
    #[arg(long, value_name = "COMMAND")]
    exec: Option<String>,
}

#[derive(Deserialize)]
struct Expect {
    refused: Option<String>,
    #[serde(default)]
    rules: Vec<String>,
    dtype: Option<String>,
    shape: Option<Vec<u64>>,
    values: Option<Box<RawValue>>,
}

/// What a reader made of a case.
enum Outcome {
    Loaded(Dense),
    /// With the rules that it names, if it is ours.
    Refused(Option<Vec<&'static str>>, String),
    Crashed(String),
}

fn io(path: &Path) -> impl FnOnce(std::io::Error) -> Error {
    let path = path.into();
    |source| Error::Io { path, source }
}

impl Conformance {
    pub fn run(&self) -> Result<Status> {
        let (cases, device) = (self.cases()?, self.device.start()?);
        let (mut by_rule, mut failed) = (BTreeMap::<String, [usize; 2]>::new(), 0);
        for (name, text) in &cases {
            let (expect, file) = split_case(text)
                .map_err(|error| Error::request(format!("{name:?} is not a case: {error}")))?;
            let outcome = match &self.exec {
                Some(command) => execute(command, &file)?,
                None => load(&file, &device),
            };
            let fault = expect.judge(outcome, self.exec.is_none())?;
            for rule in expect.rules.iter().chain(&expect.refused) {
                by_rule.entry(rule.escape_debug().to_string()).or_default()
                    [usize::from(fault.is_some())] += 1;
            }
            if let Some(fault) = fault {
                failed += 1;
                terminal::message(format_args!("FAIL {}: {fault}", name.escape_debug()));
            }
        }
        terminal::print(format_args!("{:28} passed  failed", "rule"))?;
        by_rule.iter().try_for_each(|(rule, [passed, failed])| {
            terminal::print(format_args!("{rule:28} {passed:6}  {failed:6}"))
        })?;
        let reader = self.exec.as_deref().unwrap_or(device_name(&device));
        terminal::print(format_args!(
            "{} cases on {reader}: {} passed, {failed} failed",
            cases.len(),
            cases.len() - failed
        ))?;
        Ok(if failed == 0 { Status::Fine } else { Status::Refused })
    }

    /// Each case's text by its name.
    fn cases(&self) -> Result<BTreeMap<String, String>> {
        let mut cases = BTreeMap::new();
        let Some(dir) = &self.dir else {
            for (folder, files) in &FOLDERS {
                for file in files.files() {
                    let name = format!("{folder}/{}", file.path().display());
                    cases.insert(name, String::from_utf8_lossy(file.contents()).into());
                }
            }
            return Ok(cases);
        };
        let folders =
            FOLDERS.iter().map(|(folder, _)| dir.join(folder)).filter(|folder| folder.is_dir());
        let folders: Vec<_> = folders.collect();
        for folder in if folders.is_empty() { vec![dir.clone()] } else { folders } {
            for entry in folder.read_dir().map_err(io(&folder))? {
                let path = entry.map_err(io(&folder))?.path();
                if path.extension().is_some_and(|extension| extension == "json") {
                    cases.insert(
                        path.display().to_string(),
                        std::fs::read_to_string(&path).map_err(io(&path))?,
                    );
                }
            }
        }
        if cases.is_empty() {
            Err(Error::request(format!("{dir:?} has no .json cases")))
        } else {
            Ok(cases)
        }
    }
}

/// The expectation, and the file that a reader gets, which does not give it away.
fn split_case(text: &str) -> serde_json::Result<(Expect, String)> {
    let mut keys: BTreeMap<String, &RawValue> =
        serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
    let expect = keys.remove("expect").ok_or_else(|| serde::de::Error::missing_field("expect"))?;
    let file = keys
        .get("text")
        .map_or_else(|| serde_json::to_string(&keys), |text| serde_json::from_str(text.get()))?;
    Ok((serde_json::from_str(expect.get())?, file))
}

fn load(file: &str, device: &Device) -> Outcome {
    match Tensor::from_json(file)
        .and_then(|tensor| tensor.astype(tensor.dtype().numpy())?.to_dense(device))
    {
        Ok(dense) => Outcome::Loaded(dense),
        Err(Error::Invalid(faults)) => Outcome::Refused(
            Some(faults.iter().map(|fault| fault.rule).collect()),
            faults.to_string(),
        ),
        Err(error) => Outcome::Crashed(error.to_string()),
    }
}

fn execute(command: &str, file: &str) -> Result<Outcome> {
    let words = shlex::split(command).filter(|words| !words.is_empty());
    let words =
        words.ok_or_else(|| Error::request(format!("{command:?} is not a command line")))?;
    let folder = tempfile::tempdir().map_err(io(&std::env::temp_dir()))?;
    let [case, result, log] =
        ["case.json", "dense.npy", "log"].map(|name| folder.path().join(name));
    std::fs::write(&case, file).map_err(io(&case))?;
    let errors = std::fs::File::create(&log).map_err(io(&log))?;
    let mut command = Command::new(&words[0]);
    command
        .args(&words[1..])
        .args([&case, &result])
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(errors);
    let program = Path::new(&words[0]);
    let mut child = command.spawn().map_err(io(program))?;
    let Some(status) = child.wait_timeout(TIME_LIMIT).map_err(io(program))? else {
        child.kill().and_then(|()| child.wait()).map_err(io(program))?;
        return Ok(Outcome::Crashed(format!("it did not end within {TIME_LIMIT:?}")));
    };
    let said = std::fs::read(&log).map_err(io(&log))?;
    let said = String::from_utf8_lossy(&said)
        .lines()
        .last()
        .unwrap_or_default()
        .escape_debug()
        .to_string();
    Ok(match status.code() {
        Some(0) => {
            binsparse::open(&result).and_then(|tensor| tensor.to_dense(&Device::Cpu)).map_or_else(
                |error| Outcome::Crashed(format!("its result cannot be read: {error}")),
                Outcome::Loaded,
            )
        }
        Some(1) => Outcome::Refused(None, said),
        _ => Outcome::Crashed(format!("it ended with {status}: {said}")),
    })
}

impl Expect {
    /// What is wrong with the outcome, if anything.
    fn judge(&self, outcome: Outcome, compares_types: bool) -> Result<Option<String>> {
        let dense = match (outcome, &self.refused) {
            (Outcome::Crashed(why), _) => return Ok(Some(why)),
            (Outcome::Refused(Some(rules), _), Some(rule)) if !rules.contains(&rule.as_str()) => {
                return Ok(Some(format!("refused for {rules:?}, not for {rule:?}")));
            }
            (Outcome::Refused(..), Some(_)) => return Ok(None),
            (Outcome::Refused(_, why), None) => return Ok(Some(format!("refused: {why}"))),
            (Outcome::Loaded(_), Some(rule)) => {
                return Ok(Some(format!("loaded, but it breaks {rule:?}")));
            }
            (Outcome::Loaded(dense), None) => dense,
        };
        let (Some(dtype), Some(shape), Some(values)) = (&self.dtype, &self.shape, &self.values)
        else {
            return Err(Error::request(
                "a case's `expect` needs `refused`, or `dtype`, `shape` and `values`",
            ));
        };
        if dense.shape != *shape || compares_types && dense.dtype().name() != dtype {
            return Ok(Some(format!(
                "gave {} {:?}, not {dtype:?} {shape:?}",
                dense.dtype(),
                dense.shape
            )));
        }
        let len = dense.values.len() * 8 / dense.dtype().bits();
        let vector = serde_json::json!({"version": "0.1.0", "format": "DVEC", "shape": [len], "number_of_stored_values": len, "data_types": {"values": dtype}});
        let expected = Tensor::from_json(&format!(
            r#"{{"binsparse": {vector}, "arrays": {{"values": {values}}}}}"#
        ))?
        .to_dense(&Device::Cpu)?;
        let pairs =
            (0..len).filter_map(|index| Some((index, dense.get(index)?, expected.get(index)?)));
        let wrong = pairs.into_iter().find(|&(_, found, expected)| !identical(found, expected));
        Ok(wrong
            .map(|(index, found, expected)| format!("element {index} is {found}, not {expected}")))
    }
}

fn identical(a: Number, b: Number) -> bool {
    let same = |x: f64, y: f64| x.to_bits() == y.to_bits() || x.is_nan() && y.is_nan();
    let imaginary = |number| if let Number::Complex(_, part) = number { part } else { 0.0 };
    match (a, b) {
        (Number::Integer(a), Number::Integer(b)) => a == b,
        _ => same(a.real(), b.real()) && same(imaginary(a), imaginary(b)),
    }
}
