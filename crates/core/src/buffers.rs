//! A buffer of events for each thread, so that no operator takes a lock.

use std::cell::{Cell, RefCell};
use std::hint::cold_path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;
use rtrb::{Consumer, Producer, RingBuffer};
use thread_local::ThreadLocal;

use crate::event::BufferedEvent;
use crate::place::MOST_BUFFERED_EVENTS;

/// An event's place in the order of all threads' events.
type Ticket = u64;
/// That of every event while a count has one thread. It spares an atomic addition, and comes before all others.
const SOLE_THREAD: Ticket = 0;
type Reader = Consumer<(Ticket, BufferedEvent)>;
type Writer = Producer<(Ticket, BufferedEvent)>;

thread_local! {
    /// The buffer of this thread's last count. To allocate one makes glibc tidy all that libtorch has freed.
    static SPARE: Cell<Option<(Writer, Reader)>> = const { Cell::new(None) };
}

pub(crate) struct Buffers {
    has_several_threads: AtomicBool,
    next_ticket: AtomicU64,
    writers: ThreadLocal<RefCell<Writer>>,
    readers: Mutex<Vec<Reader>>,
}

impl Buffers {
    /// The calling thread gets its buffer at once. A thread's values end in the reverse order of their first use, so
    /// the buffer then outlasts a guard that the user keeps in a `thread_local!`.
    pub fn new() -> Self {
        let buffers = Self {
            has_several_threads: false.into(),
            next_ticket: (SOLE_THREAD + 1).into(),
            writers: ThreadLocal::new(),
            readers: Mutex::default(),
        };
        buffers.add_thread();
        buffers
    }

    /// Adds an event to this thread's buffer. If that is full, `make_room` must [`drain`](Self::drain) first.
    ///
    /// The event is made last, so that it is written straight into the buffer.
    #[inline(always)]
    pub fn push(&self, event: impl FnOnce() -> BufferedEvent, make_room: impl FnOnce()) {
        let mut writer = self.writers.get().unwrap_or_else(|| self.add_thread()).borrow_mut();
        if writer.is_full() {
            cold_path();
            make_room();
        }
        // An event that follows from another thread's also follows that thread's setting of the flag.
        let ticket = match self.has_several_threads.load(Ordering::Relaxed) {
            true => self.next_ticket.fetch_add(1, Ordering::AcqRel),
            false => SOLE_THREAD,
        };
        // Forgetting the refused event spares the copy that dropping it would need.
        assert!(writer.push((ticket, event())).map_err(std::mem::forget).is_ok(), "a drained buffer has room");
    }

    #[cold]
    fn add_thread(&self) -> &RefCell<Writer> {
        let spare = SPARE.try_with(Cell::take).ok().flatten();
        let (writer, reader) = spare.unwrap_or_else(|| RingBuffer::new(MOST_BUFFERED_EVENTS));
        let mut readers = self.readers.lock();
        self.has_several_threads.store(!readers.is_empty(), Ordering::Relaxed);
        readers.push(reader);
        self.writers.get_or(|| RefCell::new(writer))
    }

    /// Takes the events of all threads, in the order in which they happened. Each is read where it lies.
    pub fn drain(&self, mut take: impl FnMut(&mut BufferedEvent)) {
        let mut readers = self.readers.lock();
        // A later event could depend on one that reaches another buffer after that buffer has been read.
        let end = self.next_ticket.load(Ordering::Acquire);
        let first_ticket = |reader: &Reader| reader.peek().map_or(end, |&(ticket, _)| ticket.min(end));
        loop {
            let first_tickets = || readers.iter().map(first_ticket).zip(0..);
            let Some((_, earliest)) = first_tickets().min().filter(|&(ticket, _)| ticket < end) else { return };
            let of_others = first_tickets().filter(|&(_, reader)| reader != earliest);
            let next_of_others = of_others.min().map_or(end, |(ticket, _)| ticket);
            take_before(next_of_others, &mut readers[earliest], &mut take);
        }
    }
}

impl Drop for Buffers {
    fn drop(&mut self) {
        // With one thread there is no doubt which writer goes with which reader.
        if let [reader] = &self.readers.get_mut()[..]
            && reader.is_empty()
        {
            let writer = std::mem::take(&mut self.writers).into_iter().next().map(RefCell::into_inner);
            _ = SPARE.try_with(|spare| spare.set(writer.zip(self.readers.get_mut().pop())));
        }
    }
}

/// Takes those of one thread's events whose tickets are below `end`.
#[inline]
fn take_before(end: Ticket, reader: &mut Reader, take: &mut impl FnMut(&mut BufferedEvent)) {
    let events = reader.read_chunk(reader.slots()).expect("it holds that many");
    // An event leaves the buffer even if `take` panics, so that it is never taken twice.
    let (events, taken) = &mut *scopeguard::guard((events, 0), |(events, taken)| events.commit(taken));
    let (older, newer) = events.as_mut_slices();
    for (_, event) in older.iter_mut().chain(newer).take_while(|(ticket, _)| *ticket < end) {
        *taken += 1;
        take(event);
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use super::*;
    use crate::event::{Event, PlainEvent};

    fn push(buffers: &Buffers, weight: u32) {
        let event = Event::Plain(PlainEvent::UsedAsEmbedding { weight });
        buffers.push(|| BufferedEvent { event, fingerprint: None }, || unreachable!("there is room"));
    }

    fn drained(buffers: &Buffers) -> Vec<u32> {
        let mut weights = Vec::new();
        buffers.drain(|buffered| match &buffered.event {
            Event::Plain(PlainEvent::UsedAsEmbedding { weight }) => weights.push(*weight),
            _ => unreachable!("no other kind was pushed"),
        });
        weights
    }

    #[test]
    fn the_events_of_two_threads_are_taken_in_the_order_in_which_they_happened() {
        let buffers = Buffers::new();
        for first in [0, 4, 8] {
            (first..first + 2).for_each(|weight| push(&buffers, weight));
            std::thread::scope(|threads| {
                threads.spawn(|| (first + 2..first + 4).for_each(|weight| push(&buffers, weight)));
            });
        }
        assert_eq!(drained(&buffers), Vec::from_iter(0..12));
    }

    #[test]
    fn a_panic_loses_only_the_event_that_was_being_taken() {
        let buffers = Buffers::new();
        (0..3).for_each(|weight| push(&buffers, weight));
        assert!(catch_unwind(AssertUnwindSafe(|| buffers.drain(|_| panic!("a bug")))).is_err());
        assert_eq!(drained(&buffers), [1, 2]);
    }
}
