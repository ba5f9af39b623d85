//! Events with any number of listeners.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::panic::Location;
use std::rc::Rc;

use crate::reactor::{Loop, Site};

/// Names a listener, for [`Emitter::off`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ListenerId(u64);

/// Calls its listeners, in the order they were added, with each event of type `E`. Clones are the same
/// emitter. For several kinds of event, make `E` an enum.
///
/// ```
/// ringloop::run(|lp| {
///     let greetings = ringloop::flow::Emitter::new();
///     greetings.once(|_, name: &&str| println!("Hello, {name}"));
///     greetings.emit(lp, "world");
///     assert_eq!(greetings.listeners(), 0);
/// })?;
/// # std::io::Result::Ok(())
/// ```
pub struct Emitter<E>(Rc<Shared<E>>);

struct Shared<E> {
    listeners: RefCell<BTreeMap<ListenerId, Rc<Listener<E>>>>,
    next_id: Cell<u64>,
    /// `Some` during an emit.
    queued: RefCell<Option<VecDeque<E>>>,
}

type OnEvent<E> = Box<dyn FnMut(&mut Loop, &E)>;

struct Listener<E> {
    callback: RefCell<OnEvent<E>>,
    once: bool,
    site: Site,
}

impl<E> Clone for Emitter<E> {
    fn clone(&self) -> Self {
        Self(Rc::clone(&self.0))
    }
}

impl<E> Default for Emitter<E> {
    fn default() -> Self {
        Self::new()
    }
}

impl<E> Emitter<E> {
    /// An emitter with no listeners.
    pub fn new() -> Self {
        Self(Rc::new(Shared {
            listeners: RefCell::default(),
            next_id: Cell::new(0),
            queued: RefCell::new(None),
        }))
    }

    /// Calls `listener` with every event from now on.
    #[track_caller]
    pub fn on(&self, listener: impl FnMut(&mut Loop, &E) + 'static) -> ListenerId {
        self.add(Box::new(listener), false)
    }

    /// Calls `listener` with the next event only.
    #[track_caller]
    pub fn once(&self, listener: impl FnOnce(&mut Loop, &E) + 'static) -> ListenerId {
        let mut listener = Some(listener);
        self.add(Box::new(move |lp, event| _ = listener.take().map(|listener| listener(lp, event))), true)
    }

    #[track_caller]
    fn add(&self, callback: OnEvent<E>, once: bool) -> ListenerId {
        let id = ListenerId(self.0.next_id.replace(self.0.next_id.get() + 1));
        let listener = Listener { callback: RefCell::new(callback), once, site: Location::caller() };
        self.0.listeners.borrow_mut().insert(id, Rc::new(listener));
        id
    }

    /// Removes a listener, even from an emit that is under way, and says whether it was there.
    pub fn off(&self, id: ListenerId) -> bool {
        let removed = self.0.listeners.borrow_mut().remove(&id);
        removed.is_some()
    }

    /// How many listeners there are.
    pub fn listeners(&self) -> usize {
        self.0.listeners.borrow().len()
    }

    /// Calls the listeners before it returns. An event that a listener emits follows the current one.
    pub fn emit(&self, lp: &mut Loop, event: E) {
        if let Some(queued) = &mut *self.0.queued.borrow_mut() {
            return queued.push_back(event);
        }
        self.0.queued.replace(Some(VecDeque::from([event])));
        let next = || self.0.queued.borrow_mut().as_mut()?.pop_front();
        while let Some(event) = next() {
            let ids = Vec::from_iter(self.0.listeners.borrow().keys().copied());
            for id in ids {
                let Some(listener) = self.0.listeners.borrow().get(&id).cloned() else { continue };
                if listener.once {
                    self.off(id);
                }
                lp.blame(listener.site);
                lp.shield(|lp| listener.callback.borrow_mut()(lp, &event));
            }
        }
        self.0.queued.take();
    }
}
