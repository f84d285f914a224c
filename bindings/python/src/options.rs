//! The keywords of `open` and `save`, as the core's options. All their rules are the core's.

use binsparse::{Format, OpenOptions, Result, SaveOptions};
use pyo3::prelude::*;

#[derive(FromPyObject)]
pub struct OpenKeywords {
    group: Option<String>,
    repair: bool,
    follow_links: bool,
    raw: bool,
    descriptor: Option<String>,
    arrays: Vec<(String, String)>,
    version: Option<String>,
}

impl OpenKeywords {
    pub fn parse(self) -> OpenOptions {
        let options =
            OpenOptions::new().with_follow_links(self.follow_links).with_repair(self.repair);
        let mut options = options.with_raw(self.raw).with_version(self.version);
        options.descriptor = self.descriptor;
        options.arrays.extend(self.arrays);
        self.group.into_iter().fold(options, OpenOptions::with_group)
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct SaveKeywords {
    format: Option<String>,
    drop_zeros: bool,
    both_triangles: bool,
    group: Option<String>,
    compress: Option<i128>,
    stamp: Option<String>,
    library: Option<String>,
    user_keys: Vec<(String, String)>,
    packing: Option<String>,
    matching: Vec<String>,
}

impl SaveKeywords {
    pub fn parse(self) -> Result<SaveOptions> {
        let mut options = SaveOptions::new()
            .with_drop_zeros(self.drop_zeros)
            .with_both_triangles(self.both_triangles);
        options.format = self.format.as_deref().map(format).transpose()?;
        options.group = self.group;
        // What no byte holds is no level either, and the core says so.
        options.compress = self.compress.map(|level| level.try_into().unwrap_or(u8::MAX));
        options.stamp = self.stamp.as_deref().map(str::parse).transpose()?.unwrap_or_default();
        options.library = self.library.as_deref().map(str::parse).transpose()?;
        options.user_keys = self.user_keys;
        options.packing = self.packing.as_deref().map(str::parse).transpose()?;
        options.matching = self.matching;
        Ok(options)
    }
}

/// A format's name, or the path of a descriptor.
pub fn format(text: &str) -> Result<Format> {
    if text.to_ascii_lowercase().ends_with(".json") { Format::of_file(text) } else { text.parse() }
}
