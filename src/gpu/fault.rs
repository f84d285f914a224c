//! A device that runs out of memory, is lost, or is used after a `fork`, gives an error.
//!
//! wgpu and CubeCL panic over the first two, on the caller's thread or on one of their own. The third
//! would wait forever for a thread that the child does not have.

use std::{
    cell::RefCell,
    fmt,
    panic::PanicHookInfo,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use cubecl::{
    client::Client,
    server::{IoError, LaunchError, ServerError},
};

use crate::{Detail, Error, Result, system::panics};

pub(super) fn out_of_memory() -> Error {
    Error::device("the GPU is out of memory; free some, or load a slice or a narrower type")
        .with(Detail::DeviceFull)
}

pub(super) fn forked() -> Error {
    Error::device(
        "a GPU cannot be used in a process that was forked from one that had used it; \
         spawn the process instead",
    )
}

/// Fails unless this is the process that first asked for a GPU. A small job asks a dozen times, so a
/// fork sets a flag: to compare process ids would take a system call each time.
pub(super) fn check_not_forked() -> Result<()> {
    static IS_CHILD: AtomicBool = AtomicBool::new(false);
    #[cfg(unix)]
    {
        static WATCH: std::sync::Once = std::sync::Once::new();
        extern "C" fn in_child() {
            IS_CHILD.store(true, Relaxed);
        }
        // SAFETY: the handler only stores to an atomic, which a forked child may do.
        WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    }
    if IS_CHILD.load(Relaxed) { Err(forked()) } else { Ok(()) }
}

/// A panic carries only text.
const OUT_OF_MEMORY: &str = "Out of Memory";
const LOST: &str = "device is lost";
const FROM_CUDA: &str = "CUDA_ERROR_";

/// The guards that are running. One that reports a loss never ends, since CubeCL's polling thread
/// may panic over that at any later time.
static GUARDS: AtomicUsize = AtomicUsize::new(0);

pub(crate) fn is_expected(panic: &PanicHookInfo) -> bool {
    let is_in = |name| panic.location().is_some_and(|place| place.file().contains(name));
    let says = |words| panic.payload_as_str().is_some_and(|text| text.contains(words));
    GUARDS.load(Relaxed) > 0
        && (is_in("wgpu") && (says(OUT_OF_MEMORY) || says(LOST)) || says(FROM_CUDA))
}

fn is_lost(client: &Client) -> bool {
    match panics::catch(|| client.read(Vec::new())) {
        Ok(read) => read.is_err_and(|error| error.is_device_poisoned()),
        Err(message) => message.contains(LOST) || message.contains(FROM_CUDA),
    }
}

/// Makes calls to the device. Meanwhile the panics that end in our errors are expected.
pub(super) fn guard<T>(client: &Client, calls: impl FnOnce() -> Result<T>) -> Result<T> {
    check_not_forked()?;
    GUARDS.fetch_add(1, Relaxed);
    let outcome = panics::catch(calls).unwrap_or_else(|message| {
        Err(if message.contains(OUT_OF_MEMORY) { out_of_memory() } else { failed(message) })
    });
    // A loss shows as any kind of error in the calls that follow it.
    if outcome.is_err() && is_lost(client) {
        let why = "the GPU was lost, as after a reset, a timeout or a kernel's fault; \
                   start the program again";
        return Err(Error::device(why).with(Detail::DeviceLost));
    }
    GUARDS.fetch_sub(1, Relaxed);
    outcome
}

type Wait = cubecl::future::DynFut<Result<(), ServerError>>;

thread_local! {
    /// On CubeCL's thread, while it makes calls [`together`]: the waits that they have put off.
    static WAITS: RefCell<Option<Vec<Wait>>> = const { RefCell::new(None) };
}

/// See [`Gpu::together`](super::Gpu::together).
pub(super) fn together<T: Send>(
    client: &Client,
    calls: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    if WAITS.with_borrow(Option::is_some) {
        return guard(client, calls);
    }
    let mut ended = None;
    let collecting = || {
        WAITS.set(Some(Vec::new()));
        ended = Some((guard(client, calls), WAITS.take()));
    };
    guard(client, || client.exclusive(collecting).map_err(explain))?;
    let (outcome, waits) = ended.expect("the calls have ended");
    waits.into_iter().flatten().try_for_each(|wait| finish(client, || wait)).and(outcome)
}

/// Like [`finish`], but among calls that are made [`together`] the wait comes after the last of them,
/// on the caller's thread. That thread would otherwise sleep through a long kernel, and wake late.
pub(super) fn finish_soon(client: &Client, start: impl FnOnce() -> Wait) -> Result<()> {
    if WAITS.with_borrow(Option::is_none) {
        return finish(client, start);
    }
    let wait = guard(client, || Ok(start()))?;
    WAITS.with_borrow_mut(|waits| waits.get_or_insert_default().push(wait));
    Ok(())
}

/// Waits for the work that `start` queues. A loss ends the thread of CubeCL's that would finish the
/// future, so a long wait asks now and then whether the device is still there.
pub(super) fn finish<T, F>(client: &Client, start: impl FnOnce() -> F) -> Result<T>
where
    F: Future<Output = Result<T, ServerError>>,
{
    const PATIENCE: Duration = Duration::from_millis(100);
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    guard(client, || {
        let (mut work, waker) = (pin!(start()), Waker::from(Arc::new(Unpark(thread::current()))));
        let mut asked = Instant::now();
        loop {
            if let Poll::Ready(outcome) = work.as_mut().poll(&mut Context::from_waker(&waker)) {
                return outcome.map_err(explain);
            }
            if asked.elapsed() >= PATIENCE {
                client.read(Vec::new()).map_err(explain)?;
                asked = Instant::now();
            } else {
                thread::park_timeout(PATIENCE);
            }
        }
    })
}

pub(super) fn explain(error: ServerError) -> Error {
    if lacks_memory(&error) { out_of_memory() } else { failed(error) }
}

fn lacks_memory(error: &ServerError) -> bool {
    use IoError::{BufferTooBig, NotFound, OutOfMemory};
    match error {
        ServerError::Several { errors, .. } => errors.iter().any(lacks_memory),
        ServerError::Unwritten { root, .. } => lacks_memory(root),
        // A buffer is not found if its allocation has panicked.
        ServerError::Io(BufferTooBig { .. } | OutOfMemory { .. } | NotFound { .. })
        | ServerError::Launch(LaunchError::OutOfMemory { .. }) => true,
        _ => false,
    }
}

pub(super) fn failed(error: impl fmt::Display) -> Error {
    let text = error.to_string();
    let cause: Vec<_> =
        text.lines().take_while(|line| !line.contains("acktrace")).map(str::trim).collect();
    Error::device(format!("the GPU failed: {}", cause.join(" ")))
}
