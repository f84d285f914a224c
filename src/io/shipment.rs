//! Many tensors on their way to one file, each of which is made only when its turn comes.

use std::{fs::File, path::Path};

use super::{
    Outgoing,
    catalog::{Key, ROOT},
    members,
    open::{Listed, list},
    replace::{changed_meanwhile, stage},
    revision::Revision,
};
use crate::{Descriptor, Error, OpenOptions, Result};

/// One tensor, ready to be written.
pub(crate) struct Parcel<'a> {
    pub descriptor: Descriptor,
    /// The descriptor as the file is to have it.
    pub text: String,
    pub arrays: Vec<Outgoing<'a>>,
    pub dense: Option<DenseForm>,
}

/// What safetensors says of a dense, row-major tensor, for readers that know no descriptor.
pub(crate) struct DenseForm {
    /// The shape of each array.
    pub shapes: Vec<Vec<u64>>,
    pub keys: Vec<(String, String)>,
}

pub(crate) type ParcelSink<'a> = &'a mut dyn FnMut(Parcel) -> Result<()>;

pub(crate) struct Shipment<'a> {
    pub names: Vec<String>,
    pub keys: &'a [Key],
    /// The revision that the old file must still have, if some of the tensors come from it.
    pub extends: Option<Option<Revision>>,
    /// Gives the sink the tensor with this index.
    pub produce: &'a dyn Fn(usize, ParcelSink) -> Result<()>,
}

impl Shipment<'_> {
    /// The keys, as the attributes of a container's root.
    pub(super) fn attributes(&self) -> Result<Vec<(String, String)>> {
        let keys = Key::texts(self.keys);
        let refusal =
            || Error::request(format!("the key {:?} is a descriptor's own", members::DESCRIPTOR));
        keys.iter().all(|(name, _)| name != members::DESCRIPTOR).then_some(keys).ok_or_else(refusal)
    }
    pub(super) fn for_each(&self, mut write: impl FnMut(&str, Parcel) -> Result<()>) -> Result<()> {
        let mut names = self.names.iter().enumerate();
        names.try_for_each(|(index, name)| (self.produce)(index, &mut |parcel| write(name, parcel)))
    }
}

/// Lets `write` fill a safetensors, GGUF or NPZ file, which replaces no tensor that is not in `shipment`.
pub(super) fn replace_archive(
    path: &Path,
    shipment: &Shipment,
    write: impl FnOnce(&mut File) -> Result<()>,
) -> Result<()> {
    let survey = || match path.metadata() {
        Ok(old) if old.is_file() && old.len() > 0 => {
            match list(path, &OpenOptions::new()).map_err(members::unreadable(path))? {
                Listed::Many(old) => old.keep_others(path, &shipment.names),
                Listed::One(_) if shipment.names.iter().any(|name| name == ROOT) => Ok(()),
                Listed::One(_) => members::keep_others(path, &[ROOT.into()], "write to a new file"),
            }
        }
        _ => Ok(()),
    };
    let revision = shipment.extends.unwrap_or_else(|| Revision::at(path));
    survey()?;
    stage(path, |staged| write(staged.as_file_mut()))?.commit_if(|| match shipment.extends {
        _ if Revision::at(path) == revision => Ok(()),
        Some(_) => Err(changed_meanwhile(path)),
        None => survey(),
    })
}
