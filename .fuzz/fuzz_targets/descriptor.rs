//! A descriptor's text; or, if the input is no JSON object, the choices that build one in code.
#![no_main]

use binsparse::{Descriptor, Inspection, Tensor};
use binsparse_fuzz::{built, exercise, file, init, shown};
use libfuzzer_sys::{arbitrary::Unstructured, fuzz_target};

fuzz_target!(init: init(), |input: &[u8]| {
    if input.starts_with(b"{") {
        let text = String::from_utf8_lossy(input);
        let Some((descriptor, _)) = shown(Descriptor::from_json(&text)) else { return };
        let written = descriptor.to_text();
        let (read, _) = Descriptor::from_json(&written).expect("we read what we write");
        assert_eq!(read.to_json(), descriptor.to_json());
        let inspection = Inspection::of_file(file(written.as_bytes()), &Default::default(), &[]);
        shown(inspection.map(|inspection| inspection.to_string()));
    } else if let Ok((descriptor, arrays)) = built::parts(&mut Unstructured::new(input)) {
        exercise(Tensor::from_parts(descriptor, arrays), input);
    }
});
