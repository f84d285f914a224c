//! Compiled kernels on disk, one to a file, for any number of processes at once.
//!
//! A file is written under another name and then renamed, so a reader sees all of it or none. It starts
//! with a hash of the rest, so one that a crash has cut short is compiled again.

use std::{
    env,
    ffi::c_char,
    fs,
    io::{self, Write},
    path::PathBuf,
};

use cubecl_core::hash::StableHasher;
use etcetera::BaseStrategy;

use crate::NvptxModule;

/// Its name has the version of CubeCL, and then a number for this crate's flags and file layout.
const FOLDER: &str = "kernels-0.11.4-1";

/// Large launches have their numbers compiled in, so there is no end of kernels. This many take
/// about 100 MB.
const MOST_KERNELS: usize = 4096;

pub struct Cache {
    folder: PathBuf,
    capacity: usize,
}

impl Cache {
    /// The cache in `BINSPARSE_CACHE`, or else among the user's other caches.
    pub fn of_user() -> Option<Self> {
        let usual = || Some(etcetera::choose_base_strategy().ok()?.cache_dir().join("binsparse"));
        let chosen = env::var_os("BINSPARSE_CACHE").filter(|path| !path.is_empty());
        let folder = chosen.map(PathBuf::from).or_else(usual)?.join(FOLDER);
        Some(Self { folder, capacity: MOST_KERNELS })
    }

    fn path(&self, key: u128) -> PathBuf {
        self.folder.join(format!("{key:032x}"))
    }

    pub fn get(&self, key: u128) -> Option<NvptxModule> {
        let file = fs::read(self.path(key)).ok()?;
        let (hash, mut rest) = file.split_first_chunk()?;
        (*hash == StableHasher::hash_one(&rest).to_le_bytes()).then_some(())?;
        let module: NvptxModule = ciborium::from_reader(&mut rest).ok()?;
        Some(NvptxModule { ptx: rest.iter().map(|&byte| byte as c_char).collect(), ..module })
    }

    pub fn put(&self, key: u128, module: &NvptxModule) -> io::Result<()> {
        let mut rest = Vec::new();
        ciborium::into_writer(module, &mut rest).map_err(io::Error::other)?;
        rest.extend(module.ptx.iter().map(|byte| byte.to_ne_bytes()[0]));
        fs::create_dir_all(&self.folder)?;
        // Unlike a temporary file, it is for whoever the user's mask lets read it.
        let mut file =
            tempfile::Builder::new().make_in(&self.folder, |path| fs::File::create_new(path))?;
        file.write_all(&StableHasher::hash_one(&&rest[..]).to_le_bytes())?;
        file.write_all(&rest)?;
        file.persist(self.path(key))?;
        self.make_room()
    }

    /// Removes the older half of a full cache.
    fn make_room(&self) -> io::Result<()> {
        let mut files: Vec<_> = fs::read_dir(&self.folder)?.flatten().collect();
        if files.len() > self.capacity {
            files.sort_by_cached_key(|file| file.metadata().and_then(|it| it.modified()).ok());
            // Another process may be removing the same ones.
            files[..files.len() / 2].iter().for_each(|file| _ = fs::remove_file(file.path()));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use cubecl_core::ir::attributes::BufferIOAttr;

    use super::*;

    fn module(size: usize) -> NvptxModule {
        let (ptx, io) = (vec![100; size], vec![BufferIOAttr::WriteOnly]);
        NvptxModule { ptx, ir: String::new(), shared_memory_size: size, io }
    }

    #[test]
    fn a_damaged_file_is_a_miss_and_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache { folder: folder.path().join("new"), capacity: 8 };
        assert_eq!(cache.get(1), None);
        cache.put(1, &module(50)).unwrap();
        let whole = fs::read(cache.path(1)).unwrap();
        for len in 0..whole.len() {
            fs::write(cache.path(1), &whole[..len]).unwrap();
            assert_eq!(cache.get(1), None);
        }
        cache.put(1, &module(50)).unwrap();
        assert_eq!(cache.get(1), Some(module(50)));
    }

    #[test]
    fn writers_at_once_never_show_another_kernel_and_stay_within_the_capacity() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache { folder: folder.path().into(), capacity: 8 };
        let write = || {
            for key in 0..200 {
                _ = cache.put(key, &module(key as usize));
                assert!(cache.get(key).is_none_or(|found| found == module(key as usize)));
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(write)));
        cache.put(500, &module(5)).unwrap();
        assert!(fs::read_dir(folder.path()).unwrap().count() <= 8);
    }
}
