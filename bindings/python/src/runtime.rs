//! Runs the core without the GIL, so that other threads run and Ctrl-C stops it.

use std::{
    mem::forget,
    ops::ControlFlow,
    process,
    sync::{Mutex, MutexGuard},
};

use binsparse::{Tensor, Watcher};
use pyo3::{exceptions::PyOSError, intern, prelude::*, sync::PyOnceLock};
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::errors::raise;

/// The threads of one process, each set started when it is first needed.
struct Threads {
    process: u32,
    /// For the calls of Python's main thread, the only one that handles signals.
    watcher: Option<Watcher>,
    /// Shared by the calls of all other threads.
    pool: Option<&'static ThreadPool>,
    /// Whether the main thread is one of a pool's own, once that has been tried. A thread can join only
    /// one pool for life, so in a forked child it may be too late.
    main_has_helpers: Option<bool>,
}

fn threads(_gil: Python<'_>) -> MutexGuard<'static, Threads> {
    // Locked only under the GIL, which whoever forks holds too.
    static THREADS: Mutex<Threads> =
        Mutex::new(Threads { process: 0, watcher: None, pool: None, main_has_helpers: None });
    let mut threads = THREADS.lock().expect("nothing panics under this lock");
    if threads.process != process::id() {
        // A forked child has none of its parent's threads, so it must not even tell them to end.
        forget(threads.watcher.take());
        (threads.process, threads.pool, threads.main_has_helpers) = (process::id(), None, None);
    }
    threads
}

/// Does `work` on all cores while other Python threads run. If a signal's handler raises, as
/// Ctrl-C's does, the work is stopped and the exception passed on.
pub fn run<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> binsparse::Result<T> + Send,
) -> PyResult<T> {
    if !is_main_thread(py)? {
        let pool = pool(py)?;
        return py.detach(|| pool.install(work)).map_err(raise);
    }
    // It is taken out meanwhile, since a signal's handler may call the module too.
    let idle = threads(py).watcher.take();
    let mut watcher = idle.map_or_else(Watcher::new, Ok).map_err(raise)?;
    let mut interruption = None;
    let outcome = py.detach(|| {
        watcher.run(work, |_| {
            interruption = Python::attach(|py| py.check_signals()).err();
            if interruption.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })
    });
    threads(py).watcher = Some(watcher);
    interruption.map_or_else(|| outcome.map_err(raise), Err)
}

/// [`run`] for a result of `tensor`. If that is quick, the main thread starts on it at once, and others
/// join in as they wake. Signals wait until it ends.
pub fn run_for<T: Send>(
    py: Python<'_>,
    tensor: &Tensor,
    work: impl FnOnce() -> binsparse::Result<T> + Send,
) -> PyResult<T> {
    let join_a_pool = || ThreadPoolBuilder::new().use_current_thread().build().map(forget).is_ok();
    let stays = tensor.is_quick()
        && is_main_thread(py)?
        && *threads(py).main_has_helpers.get_or_insert_with(join_a_pool);
    if stays { py.detach(work).map_err(raise) } else { run(py, work) }
}

fn is_main_thread(py: Python<'_>) -> PyResult<bool> {
    static THREADING: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    let threading = THREADING.get_or_try_init(py, || py.import("threading").map(Bound::unbind))?;
    let threading = threading.bind(py);
    let main = threading.call_method0(intern!(py, "main_thread"))?.getattr(intern!(py, "ident"))?;
    main.eq(threading.call_method0(intern!(py, "get_ident"))?)
}

fn pool(py: Python<'_>) -> PyResult<&'static ThreadPool> {
    let mut threads = threads(py);
    if let Some(pool) = threads.pool {
        return Ok(pool);
    }
    let pool = ThreadPoolBuilder::new()
        .build()
        .map_err(|error| PyOSError::new_err(format!("cannot start threads: {error}")))?;
    Ok(threads.pool.insert(Box::leak(Box::new(pool))))
}

/// Keeps off the terminal the panics that the core turns into errors. The hook belongs to this
/// module's own copy of Rust's library, so other extensions keep theirs.
pub fn quieten_caught_panics() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if !binsparse::catches_panic(panic) {
            report(panic);
        }
    }));
}
