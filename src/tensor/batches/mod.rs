//! An epoch of minibatches, read ahead on threads of their own.
//!
//! Random rows of a file are slow to read, above all if it is compressed. So chunks of neighbouring
//! rows are shuffled, a *buffer* of them is read into memory, and its rows are shuffled again. The next
//! buffer is read while the batches of this one are used.

mod epoch;

use std::{
    ops::ControlFlow,
    sync::{
        Arc,
        mpsc::{Receiver, SyncSender, sync_channel},
    },
    thread,
};

use epoch::Epoch;

use super::Tensor;
use crate::{
    DType, Descriptor, Detail, EncodeOptions, Error, Format, Result, Watcher,
    format::array::Chunking,
    system::{
        memory,
        recycle::{BATCHES_BYTES, Recycling},
    },
};

/// The bytes of a chunk of rows, unless the file's own chunks are large beside that.
const CHUNK_BYTES: u64 = 1 << 20;
/// A chunk of rows spans at least so many of the file's, since one more is inflated for its two ends.
const FILE_CHUNKS: u64 = 4;
/// A buffer has at least so many chunks.
const LEAST_CHUNKS: u64 = 16;
/// However small the buffer, an epoch inflates each of the file's own chunks only about so often.
const MOST_INFLATIONS: u64 = 4;

/// How [`Tensor::batches`] cuts an epoch.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BatchOptions {
    /// The rows of a batch. A rank's last two may have fewer.
    pub size: u64,
    /// With a seed the rows are shuffled. All ranks need the same one, and each epoch another.
    pub seed: Option<u64>,
    /// Which of `world_size` shares of the rows this is.
    pub rank: u64,
    /// The processes that share the epoch.
    pub world_size: u64,
    /// About the stored bytes of a file that are shuffled together. Two such buffers are in memory.
    pub buffer: u64,
}

impl BatchOptions {
    /// Batches of `size` rows in their own order, all for one process, with a buffer of 256 MiB.
    pub fn new(size: u64) -> Self {
        Self { size, seed: None, rank: 0, world_size: 1, buffer: 256 << 20 }
    }

    /// Sets [`seed`](Self::seed).
    pub fn with_shuffle(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Sets [`rank`](Self::rank) and [`world_size`](Self::world_size).
    pub fn with_rank(self, rank: u64, world_size: u64) -> Self {
        Self { rank, world_size, ..self }
    }

    /// Sets [`buffer`](Self::buffer).
    pub fn with_buffer(self, bytes: u64) -> Self {
        Self { buffer: bytes, ..self }
    }

    /// The batches that each rank gets of so many `rows`.
    fn batches_in(&self, rows: u64) -> u64 {
        rows.div_ceil(self.world_size).div_ceil(self.size)
    }
}

/// Some rows of a tensor.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Minibatch {
    /// The rows, as a view of a tensor in memory.
    pub values: Tensor,
    /// The number that each has in the whole tensor.
    pub rows: Vec<u64>,
}

/// Rows in memory, their numbers unless that tensor is the whole one, and batches of places there.
struct Loaded {
    tensor: Tensor,
    is_whole: bool,
    rows: Vec<u64>,
    batches: std::vec::IntoIter<Vec<u64>>,
}

/// The batches of one epoch. See [`Tensor::batches`]. After an error there are no more.
pub struct Batches {
    /// What the reading thread starts from, at the first batch.
    start: Option<(Reader, SyncSender<Result<Loaded>>)>,
    loaded: Receiver<Result<Loaded>>,
    current: Option<Loaded>,
    left: u64,
    /// The reading thread stops when it is the last to have this.
    alive: Arc<()>,
    /// From the first batch to the last.
    recycling: Option<Recycling>,
}

struct Reader {
    tensor: Tensor,
    options: BatchOptions,
}

impl Tensor {
    /// One epoch of minibatches along the first axis. Across the ranks every row comes exactly once,
    /// and each rank gets as many batches.
    ///
    /// ```
    /// use binsparse::BatchOptions;
    ///
    /// let matrix = binsparse::open("fixtures/bsr_11x37.bsp.h5")?;
    /// for batch in matrix.batches(&BatchOptions::new(4).with_shuffle(1))? {
    ///     let batch = batch?;
    ///     let same = matrix.take(0, batch.rows)?;
    ///     assert_eq!(batch.values.to_ndarray::<f32>()?, same.to_ndarray::<f32>()?);
    /// }
    /// # Ok::<(), binsparse::Error>(())
    /// ```
    pub fn batches(&self, options: &BatchOptions) -> Result<Batches> {
        let &BatchOptions { size, rank, world_size, .. } = options;
        let refuse = |name, why: String| Err(Error::request(why).with(Detail::Option { name }));
        let Some(&rows) = self.shape().first() else {
            return Err(Error::request("a tensor of rank 0 has no rows to make batches of"));
        };
        if size == 0 {
            return refuse("size", "a batch needs one row at least".into());
        } else if rank >= world_size {
            return refuse("rank", format!("there is no rank {rank} among {world_size}"));
        }
        memory::reserve(u128::from(rows) * 64, "the order of the rows")?;
        let (sender, loaded) = sync_channel(0);
        let start = Some((Reader { tensor: self.clone(), options: options.clone() }, sender));
        let left = options.batches_in(rows);
        Ok(Batches { start, loaded, current: None, left, alive: Arc::default(), recycling: None })
    }
}

impl Reader {
    /// The rows of a chunk and of a buffer. They depend on nothing but the stored tensor and the
    /// options, so all ranks agree.
    fn sizes(&self, rows: u64) -> [u64; 2] {
        let in_bytes = |elements: u64, size: usize| elements.saturating_mul(size as u64);
        let (mut bytes, mut chunk, mut inflated) = (0_u64, 0_u64, 0);
        for array in self.tensor.stored().contents.arrays.values() {
            let (size, Chunking { elements, codecs }) = (array.dtype().bytes(1), array.chunking());
            let own = in_bytes(elements.unwrap_or(0), size);
            bytes = bytes.saturating_add(in_bytes(array.len(), size));
            chunk = chunk.saturating_add(own.saturating_mul(FILE_CHUNKS));
            inflated = inflated.max(if codecs.is_empty() { 0 } else { own });
        }
        let buffer = self.options.buffer.max(inflated);
        let chunk =
            chunk.max(CHUNK_BYTES).min(buffer / LEAST_CHUNKS).max(inflated / MOST_INFLATIONS);
        // A view of some rows has rows as long as the whole tensor's.
        let row_bytes = bytes.div_ceil(rows.max(self.stored_rows()).max(1)).max(1);
        match buffer / row_bytes {
            // Across the stored order, as in CSC, each buffer would be a search through all entries.
            in_buffer if in_buffer >= rows || self.tensor.is_in_memory() => [1, u64::MAX],
            in_buffer => [(chunk / row_bytes).max(1), in_buffer],
        }
    }

    /// The extent of the outermost stored dimension, if the rows run along that.
    fn stored_rows(&self) -> u64 {
        let stored = self.tensor.stored();
        let gather = self.tensor.viewed(stored, true);
        let runs_along = !gather.layout.is_empty() && gather.layout.dims_along(0) == [0];
        if runs_along { stored.storage.shape[0] } else { 0 }
    }

    /// Whether any rows are quick to take from the tensor as it is.
    fn is_at_hand(&self) -> bool {
        let stored = self.tensor.stored();
        // The mirror of a symmetric matrix has a part of each row in every stored one.
        let has_rows = self.stored_rows() > 0 && stored.storage.structure.is_none();
        self.tensor.is_in_memory() && (!stored.storage.is_sparse() || has_rows)
    }

    fn load(&self, rows: &[u64]) -> Result<Tensor> {
        let (tensor, is_sparse) = (&self.tensor, self.tensor.descriptor().tail_start() > 0);
        let format = match tensor.shape().len() {
            _ if !is_sparse => Some(Format::Named("DENSE")),
            2 if !tensor.is_quantized() => {
                // With narrower indices, each batch would widen them again.
                let shape = vec![rows.len() as u64, tensor.shape()[1]];
                let mut csr = Descriptor::named("CSR", shape, tensor.dtype(), 0)?;
                csr.index_types.iter_mut().for_each(|(_, dtype)| *dtype = DType::I32);
                Some(Format::Like(csr.into()))
            }
            _ => None,
        };
        let options = EncodeOptions::from(format).with_both_triangles(true);
        tensor.take(0, rows.iter().copied())?.encode(&options)
    }

    /// Sends the buffers, until the epoch ends or nobody waits for them.
    fn run(self, sender: &SyncSender<Result<Loaded>>, alive: Arc<()>) -> Result<()> {
        let (rows, is_whole) = (self.tensor.shape()[0], self.is_at_hand());
        let [chunk, buffer] = if is_whole { [1, u64::MAX] } else { self.sizes(rows) };
        let mut epoch = Epoch::new(rows, chunk, &self.options);
        let mut watcher = if is_whole { None } else { Some(Watcher::new()?) };
        let is_wanted = |_| match Arc::strong_count(&alive) {
            1 => ControlFlow::Break(()),
            _ => ControlFlow::Continue(()),
        };
        while let Some((rows, batches)) = epoch.next(buffer) {
            let tensor = match &mut watcher {
                Some(watcher) => watcher.run(|| self.load(&rows), is_wanted)?,
                None => self.tensor.clone(),
            };
            if sender
                .send(Ok(Loaded { tensor, is_whole, rows, batches: batches.into_iter() }))
                .is_err()
            {
                break;
            }
        }
        Ok(())
    }
}

impl Batches {
    fn advance(&mut self) -> Result<Minibatch> {
        if let Some((reader, sender)) = self.start.take() {
            reader.tensor.stored().reuse.note_batches();
            self.recycling =
                Some(Recycling::new(reader.options.buffer.saturating_add(BATCHES_BYTES)));
            let alive = self.alive.clone();
            let read = move || {
                reader.run(&sender, alive).or_else(|error| sender.send(Err(error)).map_err(drop))
            };
            thread::Builder::new().spawn(read).map_err(Error::no_thread)?;
        }
        // The old buffer goes before the reader is let on to the one after the next.
        self.current.take_if(|current| current.batches.len() == 0);
        let Loaded { tensor, is_whole, rows, batches } = match &mut self.current {
            Some(current) => current,
            none => {
                none.insert(self.loaded.recv().expect("the reader sends all batches or an error")?)
            }
        };
        let places = batches.next().expect("a buffer has batches");
        let rows = Vec::from_iter(places.iter().map(|&place| rows[place as usize]));
        let values = tensor.take(0, if *is_whole { &rows } else { &places }.iter().copied())?;
        Ok(Minibatch { values, rows })
    }
}

impl Iterator for Batches {
    type Item = Result<Minibatch>;

    fn next(&mut self) -> Option<Self::Item> {
        self.recycling.take_if(|_| self.left == 0);
        self.left = self.left.checked_sub(1)?;
        Some(self.advance().inspect_err(|_| self.left = 0))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.left as usize, Some(self.left as usize))
    }
}

impl ExactSizeIterator for Batches {}
