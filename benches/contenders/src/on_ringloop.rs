use std::cell::Cell;
use std::rc::Rc;

use ringloop::handlers::files::{Cache, Directory, Files, Options};
use ringloop::http::{self, Client, Handler};
use ringloop::net::Listener;
use ringloop::{Builder, Loop, fs};

use crate::{ANY_PORT, FETCHES_EACH, HELLO, READS_EACH, TIMERS, WIDTH, delay};

thread_local!(static DONE: Cell<usize> = const { Cell::new(0) });

fn count(main: impl FnOnce(&mut Loop)) -> usize {
    ringloop::run(main).unwrap();
    DONE.get()
}

fn note_one() {
    DONE.set(DONE.get() + 1);
}

pub fn read(directory: &str) -> usize {
    fn again(lp: &mut Loop, path: Rc<str>, left: usize) {
        fs::read_file(lp, &*path.clone(), move |lp, bytes| {
            assert_eq!(bytes.unwrap().len(), 1024);
            note_one();
            if left > 1 {
                again(lp, path, left - 1);
            }
        });
    }
    count(|lp| (0..WIDTH).for_each(|file| again(lp, format!("{directory}/{file}").into(), READS_EACH)))
}

pub fn timers() -> usize {
    count(|lp| (0..TIMERS).for_each(|timer| _ = lp.set_timeout(delay(timer), |_| note_one())))
}

pub fn fetch(address: &str) -> usize {
    fn again(lp: &mut Loop, client: Client, url: Rc<str>, left: usize) {
        client.get(&url).fetch(lp, move |lp, body| {
            assert_eq!(body.unwrap(), HELLO);
            note_one();
            if left > 1 {
                again(lp, client, url, left - 1);
            }
        });
    }
    let client = Client::new();
    count(|lp| {
        (0..WIDTH).for_each(|_| again(lp, client.clone(), format!("http://{address}/").into(), FETCHES_EACH))
    })
}

fn listen(lp: &mut Loop, handler: impl Handler) {
    println!("{}", http::create_server(handler).listen(lp, ANY_PORT).unwrap());
}

pub fn hello() {
    ringloop::run(|lp| {
        listen(lp, |lp, _, response| response.header("Content-Type", "text/plain").send(lp, HELLO))
    })
    .unwrap();
}

pub fn files(directory: &str, guarded: bool) {
    let (cache, directory) =
        (Cache::new(1 << 20).unwrap(), Directory::new(directory, Options::default()).unwrap());
    let builder = if guarded { Builder::new() } else { Builder::new().stall_threshold(None) };
    let main = |lp: &mut Loop| {
        let handler = Files::new(lp, &cache).into_handler(directory);
        listen(lp, handler);
    };
    builder.run(main).unwrap();
}

pub fn echo() {
    let listener = Listener::bind(ANY_PORT.parse().unwrap()).unwrap();
    println!("{}", listener.address());
    let echo = |lp: &mut Loop, stream: ringloop::net::Stream| {
        let (reader, writer) = stream.split();
        reader.pipe(lp, writer, |_, _| ());
    };
    ringloop::run(|lp| _ = listener.accept(lp, echo).unwrap()).unwrap();
}
