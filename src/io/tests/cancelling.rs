//! Long work on files stops when it is asked to, and leaves things as they were.

use std::{ops::ControlFlow, thread};

use super::*;
use crate::{Progress, Watcher, system::watch::checkpoint};

/// Runs `work` under a watcher that cancels it at once. The work calls its argument to wait for that.
fn cancelled<T: Send>(work: impl FnOnce(&dyn Fn()) -> Result<T> + Send) -> Result<T> {
    let wait = || {
        while checkpoint().is_ok() {
            thread::yield_now();
        }
    };
    // Wrapped, since the watcher would turn any other error into a cancellation.
    Watcher::new()?.run(|| Ok(work(&wait)), |_| ControlFlow::Break(()))?
}

#[test]
fn a_write_that_is_cancelled_early_or_late_leaves_only_the_old_output() {
    let text = vector(vec![7u32]).descriptor.to_text();
    let plain = EXTENSIONS.map(|extension| (extension, None, 0));
    let others = [("h5", Some("/"), 1), ("npz", None, 1), ("zarr", Some("new"), 1)];
    for (extension, group, level) in plain.into_iter().chain(others) {
        let directory = tempdir().unwrap();
        let path = directory.path().join(format!("a.{extension}"));
        save(&path, &vector(vec![1u32, 2]), None, 0).unwrap();
        let inside = || directory::names(&path).unwrap_or_default();
        let before = inside();
        for is_early in [true, false] {
            let outcome = cancelled(|wait| {
                let write_values = Box::new(|sink: &mut dyn io::Write| {
                    is_early.then(wait);
                    put(sink, &7u32.to_le_bytes()).inspect(|()| assert!(!is_early))?;
                    wait();
                    Ok(())
                });
                let (name, dtype) = ("values".into(), DType::U32);
                let array = Outgoing { name, dtype, count: 1, write: write_values };
                let options = WriteOptions { group: group.map(Into::into), compress: Some(level) };
                write(&path, &text, vec![array], &options)
            });
            assert!(matches!(outcome, Err(Error::Cancelled)), "{extension}: {outcome:?}");
            assert_eq!(values(&path, None).unwrap(), [1, 2]);
            assert_eq!(directory::names(directory.path()).unwrap(), [format!("a.{extension}")]);
            assert_eq!(inside(), before);
        }
    }
}

#[test]
fn a_read_of_any_container_can_be_cancelled() {
    let directory = tempdir().unwrap();
    for extension in EXTENSIONS {
        let path = directory.path().join(format!("a.{extension}"));
        save(&path, &vector(vec![1u32, 2]), None, 0).unwrap();
        let array = open(&path, None).unwrap().arrays["values"].clone();
        let outcome = cancelled(|wait| {
            wait();
            match extension {
                "json" => open(&path, None).map(drop),
                _ => array.read_all().map(drop),
            }
        });
        assert!(matches!(outcome, Err(Error::Cancelled)), "{extension}: {outcome:?}");
    }
}

#[test]
fn a_cancelled_read_does_not_wait_for_the_codec_of_a_large_chunk() {
    struct Endless(std::sync::Mutex<std::sync::mpsc::Receiver<()>>);

    impl chunks::Decoder for Endless {
        fn decode(&self, _: u64, _: &mut [u8]) -> Result<()> {
            _ = self.0.lock().unwrap().recv();
            Ok(())
        }

        fn codecs(&self) -> Vec<String> {
            Vec::new()
        }
    }

    let (_until_the_test_ends, endless) = std::sync::mpsc::channel();
    let chunked = chunks::Chunked::new(Endless(endless.into()), 64 << 20, 64 << 20);
    let outcome = cancelled(|_| source::Bytes::read_at(&chunked, 0, &mut [0]));
    assert!(matches!(outcome, Err(Error::Cancelled)));
}

#[test]
fn a_writer_reports_the_bytes_of_all_its_arrays() {
    let directory = tempdir().unwrap();
    let contents =
        parts::coo(&[9], vec![vec![1u64, 5].into()], vec![1u16, 2].into(), None).unwrap();
    let work = || {
        save(&directory.path().join("a.h5"), &contents, None, 0)?;
        loop {
            checkpoint()?;
            thread::yield_now();
        }
    };
    let mut ticks = 0;
    let mut last = Progress::default();
    let outcome: Result<()> = Watcher::new().unwrap().run(work, |progress| {
        (last, ticks) = (progress, ticks + 1);
        if last.done == 20 || ticks > 1200 {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    });
    assert!(matches!(outcome, Err(Error::Cancelled)));
    assert_eq!((last.done, last.total), (20, 20));
}
