//! A device that runs out of memory, or is lost, gives an error.
//!
//! wgpu and CubeCL panic over both, on the caller's thread or on one of their own.

use std::{
    fmt,
    pin::pin,
    sync::{
        Arc, Once,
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

use crate::{Error, Result, panics};

pub(super) fn out_of_memory() -> Error {
    Error::Device("the GPU is out of memory".into())
}

/// Once a loss is reported, CubeCL's polling thread may panic over it at any time.
static WAS_LOST: AtomicBool = AtomicBool::new(false);

fn lost() -> Error {
    WAS_LOST.store(true, Relaxed);
    Error::Device("the GPU was lost, as after a reset or a timeout of its driver".into())
}

/// A panic carries only text.
fn known_panic(message: &str) -> Option<Error> {
    let causes = [("Out of Memory", out_of_memory as fn() -> Error), ("device is lost", lost)];
    causes.iter().find(|(words, _)| message.contains(words)).map(|(_, error)| error())
}

/// Makes calls to the device. Meanwhile the panics that end in our errors are not printed.
pub(super) fn guard<T>(calls: impl FnOnce() -> Result<T>) -> Result<T> {
    static RUNNING: AtomicUsize = AtomicUsize::new(0);
    static SILENCED: Once = Once::new();
    SILENCED.call_once(|| {
        panics::silence(|info| {
            let expected = RUNNING.load(Relaxed) > 0 || WAS_LOST.load(Relaxed);
            expected && info.payload_as_str().and_then(known_panic).is_some()
        });
    });
    RUNNING.fetch_add(1, Relaxed);
    let outcome = panics::catch(calls);
    RUNNING.fetch_sub(1, Relaxed);
    outcome.unwrap_or_else(|message| Err(known_panic(&message).unwrap_or_else(|| failed(message))))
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
    guard(|| {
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
    match &error {
        _ if error.is_device_poisoned() => lost(),
        _ if lacks_memory(&error) => out_of_memory(),
        _ => failed(error),
    }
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
    Error::Device(format!("the GPU failed: {}", cause.join(" ")))
}
