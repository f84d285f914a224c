//! Progress and cancellation, for all long work.
//!
//! A [`Watcher`] owns the threads that its work runs on, and each of them knows it. So a loop
//! anywhere in the library can ask whether to stop, and no call has to pass a token along.

use std::{
    cell::RefCell,
    ops::ControlFlow,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
        mpsc::channel,
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::{Error, Result};

/// How often the caller hears of the work: often enough that Ctrl-C feels immediate.
const TICK: Duration = Duration::from_millis(50);

/// How far the writing of a file has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The part of `total` that is done.
    pub done: u64,
    /// All that is to be done, or 0 while that is not known.
    pub total: u64,
}

#[derive(Default)]
struct State {
    cancelled: AtomicBool,
    done: AtomicU64,
    total: AtomicU64,
    /// If the reports are of one part of the work: all before that part, its size, and the whole's.
    part: [AtomicU64; 3],
}

thread_local! {
    static WATCHED: RefCell<Option<Arc<State>>> = const { RefCell::new(None) };
}

/// Runs calls of this library so that they report their progress and can be stopped.
///
/// ```
/// use std::ops::ControlFlow;
///
/// let values = binsparse::Watcher::new()?.run(
///     || binsparse::open("fixtures/bsr_11x37.npy")?.to_dense(&Default::default()),
///     |_progress| ControlFlow::Continue(()),
/// )?;
/// assert_eq!(values.shape, [11, 37]);
/// # Ok::<(), binsparse::Error>(())
/// ```
pub struct Watcher {
    threads: ThreadPool,
    state: Arc<State>,
    /// Dropped after the pool, which only tells its threads to end.
    _ending: Joined,
}

/// Waits for threads when it is dropped. A thread that ends while the process exits can crash it:
/// both free what a GPU's driver keeps for that thread.
#[derive(Default)]
struct Joined(Vec<JoinHandle<()>>);

impl Drop for Joined {
    fn drop(&mut self) {
        self.0.drain(..).for_each(|thread| drop(thread.join()));
    }
}

impl Watcher {
    /// Starts a thread for each core. Keep the watcher for further calls.
    pub fn new() -> Result<Self> {
        let state = Arc::<State>::default();
        let shared = state.clone();
        let introduce = move |_| WATCHED.set(Some(shared.clone()));
        let mut ending = Joined::default();
        let spawn = |worker: rayon::ThreadBuilder| {
            thread::Builder::new().spawn(|| worker.run()).map(|thread| ending.0.push(thread))
        };
        let threads =
            ThreadPoolBuilder::new().start_handler(introduce).spawn_handler(spawn).build();
        Ok(Self { threads: threads.map_err(Error::no_thread)?, state, _ending: ending })
    }

    /// Does `work`, and meanwhile calls `tick` on this thread 20 times a second.
    ///
    /// If `tick` breaks, the work soon ends with [`Error::Cancelled`]. A file that it was about to
    /// replace then stays as it was, and nothing is left beside it.
    pub fn run<T: Send>(
        &mut self,
        work: impl FnOnce() -> Result<T> + Send,
        mut tick: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<T> {
        let State { cancelled, done, total, part } = &*self.state;
        part[2].store(0, Relaxed);
        cancelled.store(false, Relaxed);
        total.store(0, Relaxed);
        let (finished, outcome) = channel();
        let job: Box<dyn FnOnce() + Send + '_> =
            Box::new(move || drop(finished.send(catch_unwind(AssertUnwindSafe(work)))));
        // A scope would wait as a worker of this thread's own pool, if it is in one. In a forked child
        // that pool's locks may be held for ever.
        // SAFETY: nothing below returns or unwinds before the job has sent its outcome, by which time
        // it has dropped all that it borrows.
        self.threads.spawn(unsafe {
            std::mem::transmute::<Box<dyn FnOnce() + Send + '_>, Box<dyn FnOnce() + Send>>(job)
        });
        let mut ticked = Ok(ControlFlow::Continue(()));
        let ended = loop {
            if let Ok(ended) = outcome.recv_timeout(TICK) {
                break ended;
            } else if !cancelled.load(Relaxed) {
                let now = Progress { done: done.load(Relaxed), total: total.load(Relaxed) };
                ticked = catch_unwind(AssertUnwindSafe(|| tick(now)));
                cancelled.store(!matches!(ticked, Ok(ControlFlow::Continue(()))), Relaxed);
            }
        };
        match ticked.and(ended).unwrap_or_else(|panic| resume_unwind(panic)) {
            // On its way up, a cancellation may have been taken for another fault.
            Err(_) if cancelled.load(Relaxed) => Err(Error::Cancelled),
            result => result,
        }
    }
}

/// Fails if the work was cancelled. Every loop that can take a second comes through here.
pub(crate) fn checkpoint() -> Result<()> {
    let cancelled = |state: &Arc<State>| state.cancelled.load(Relaxed);
    match WATCHED.with_borrow(|watched| watched.as_ref().is_some_and(cancelled)) {
        true => Err(Error::Cancelled),
        false => Ok(()),
    }
}

/// The watcher of some work, to go with a part of it to a thread that also serves other work.
pub(crate) struct Watch(Option<Arc<State>>);

impl Watch {
    pub fn current() -> Self {
        Self(WATCHED.with_borrow(Clone::clone))
    }

    /// Does `work`, which this watcher can cancel and no other.
    pub fn over<T>(&self, work: impl FnOnce() -> T) -> T {
        let own = WATCHED.replace(self.0.clone());
        let outcome = work();
        WATCHED.set(own);
        outcome
    }
}

/// Tells the watcher, if there is one, how far the work has come.
pub(crate) fn report(done: u64, total: u64) {
    WATCHED.with_borrow(|watched| {
        if let Some(state) = watched {
            let [before, size, whole] = state.part.each_ref().map(|number| number.load(Relaxed));
            let share = (u128::from(done) * u128::from(size) / u128::from(total.max(1))) as u64;
            state.done.store(if whole > 0 { before.saturating_add(share) } else { done }, Relaxed);
            state.total.store(if whole > 0 { whole } else { total }, Relaxed);
        }
    });
}

/// Takes later reports to be of one `part` of the `whole` work, so that one bar shows all of it.
pub(crate) fn begin_part(part: std::ops::Range<u64>, whole: u64) {
    WATCHED.with_borrow(|watched| {
        let places = watched.iter().flat_map(|state| &state.part);
        places
            .zip([part.start, part.end - part.start, whole])
            .for_each(|(to, n)| to.store(n, Relaxed));
    });
    report(0, 1);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn its_threads_have_ended_once_a_watcher_is_dropped() {
        let watcher = Watcher::new().unwrap();
        let state = Arc::downgrade(&watcher.state);
        drop(watcher);
        assert_eq!(state.strong_count(), 0);
    }

    #[test]
    fn a_panic_on_either_side_comes_only_after_the_work_has_ended() {
        let (mut watcher, mut has_ended) = (Watcher::new().unwrap(), false);
        let work = || {
            while checkpoint().is_ok() {
                thread::yield_now();
            }
            has_ended = true;
            Ok(())
        };
        assert!(catch_unwind(AssertUnwindSafe(|| watcher.run(work, |_| panic!("tick")))).is_err());
        assert!(has_ended);
        let run = || watcher.run::<()>(|| panic!("work"), |_| ControlFlow::Continue(()));
        assert!(catch_unwind(AssertUnwindSafe(run)).is_err());
    }

    #[test]
    fn a_stolen_part_is_not_cancelled_with_the_work_that_its_thread_had() {
        let cancelled = Arc::new(State { cancelled: true.into(), ..State::default() });
        let introduce = move |_| WATCHED.set(Some(cancelled.clone()));
        let pool = ThreadPoolBuilder::new().num_threads(2).start_handler(introduce).build();
        // Both parts must be under way at once, so the second is the other thread's.
        let both = std::sync::Barrier::new(2);
        let part = || (both.wait(), checkpoint().is_ok()).1;
        let work = || Watch(None).over(|| crate::system::parallel::join(part, part));
        assert_eq!(pool.unwrap().install(work), (true, true));
    }
}
