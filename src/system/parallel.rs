//! Tasks on all cores, for a list of parts that each take some microseconds or more.
//!
//! Rayon's own iterators are compiled anew for every closure, and in generic code for every type too.
//! All over this crate, that would add a quarter to its code. Here Rayon sees only trait objects. Its
//! iterators still suit the few loops that keep spare memory for each thread, or go by single elements.
//!
//! A list is halved again and again, and an idle thread takes the largest half that waits. So each
//! thread works through neighbouring parts. A list of one part wakes no thread.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::watch::Watch;

/// Does both, side by side if a thread is idle.
pub(crate) fn join<A: Send, B: Send>(
    first: impl FnOnce() -> A + Send,
    second: impl FnOnce() -> B + Send,
) -> (A, B) {
    let (mut first, mut second, mut results) = (Some(first), Some(second), (None, None));
    both(&mut || results.0 = first.take().map(|work| work()), &mut || {
        results.1 = second.take().map(|work| work());
    });
    results.0.zip(results.1).expect("both have ended")
}

fn both(first: &mut (dyn FnMut() + Send), second: &mut (dyn FnMut() + Send)) {
    let watch = Watch::current();
    rayon::join(first, || watch.over(second));
}

/// What `work` gives for each of the `parts`, in their order.
pub(crate) fn map<T: Send, R: Send>(
    parts: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    map_all(parts.into_iter().collect(), &work)
}

fn map_all<T: Send, R: Send>(parts: Vec<T>, work: &(dyn Fn(T) -> R + Sync)) -> Vec<R> {
    let mut tasks = Vec::from_iter(parts.into_iter().map(|part| (Some(part), None)));
    halve(&mut tasks, &|(part, result)| *result = part.take().map(work));
    tasks.into_iter().filter_map(|(_, result)| result).collect()
}

fn halve<T: Send>(tasks: &mut [T], work: &(dyn Fn(&mut T) + Sync)) {
    match tasks.len() {
        0 | 1 => tasks.iter_mut().for_each(work),
        len => {
            let (low, high) = tasks.split_at_mut(len / 2);
            both(&mut || halve(low, work), &mut || halve(high, work));
        }
    }
}

/// Like [`map`], but no part is begun after one has failed.
pub(crate) fn try_map<T: Send, R: Send, E: Send>(
    parts: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> Result<R, E> + Sync,
) -> Result<Vec<R>, E> {
    try_map_all(parts.into_iter().collect(), &work)
}

fn try_map_all<T: Send, R: Send, E: Send>(
    parts: Vec<T>,
    work: &(dyn Fn(T) -> Result<R, E> + Sync),
) -> Result<Vec<R>, E> {
    let has_failed = AtomicBool::new(false);
    let attempt = |part| work(part).inspect_err(|_| has_failed.store(true, Relaxed));
    let outcomes = map_all(parts, &|part| (!has_failed.load(Relaxed)).then(|| attempt(part)));
    outcomes.into_iter().flatten().collect()
}

/// Whether `holds` is true of all the parts. No part is begun after it was false of one.
pub(crate) fn all<T: Send>(
    parts: impl IntoIterator<Item = T>,
    holds: impl Fn(T) -> bool + Sync,
) -> bool {
    try_for_each(parts, |part| holds(part).then_some(()).ok_or(())).is_ok()
}

pub(crate) fn for_each<T: Send>(parts: impl IntoIterator<Item = T>, work: impl Fn(T) + Sync) {
    map(parts, work);
}

pub(crate) fn try_for_each<T: Send, E: Send>(
    parts: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> Result<(), E> + Sync,
) -> Result<(), E> {
    try_map(parts, work).map(drop)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use super::*;

    #[test]
    fn results_keep_the_order_of_their_parts() {
        for len in [0, 1, 2, 7, 1000] {
            assert!(map(0..len, |k| 2 * k).into_iter().eq((0..len).map(|k| 2 * k)));
        }
        assert_eq!(join(|| 1, || "two"), (1, "two"));
    }

    #[test]
    fn a_failure_ends_the_work() {
        let begun = AtomicUsize::new(0);
        let fail = |_| Err::<(), _>(begun.fetch_add(1, Relaxed));
        assert!(try_for_each(0..100_000, fail).is_err());
        assert!(begun.into_inner() <= rayon::current_num_threads());
    }
}
