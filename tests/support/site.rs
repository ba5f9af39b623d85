//! The built-in file handler and store, mounted on one directory.

use std::path::Path;

use ringloop::Loop;
use ringloop::handlers::files::{self, Cache, Directory, Files};
use ringloop::handlers::store::{self, Access, Store, Stores, Volume};
use ringloop::handlers::with_clean_path;
use ringloop::http::{self, Server};

/// A server for `root`. Requests whose query is `store` go to a store, and the others to the file handler.
pub fn files_and_store(lp: &mut Loop, root: &Path, cache_bytes: usize) -> Server {
    let directory = Directory::new(root, files::Options::default()).unwrap();
    let mut options = store::Options::new(Access::Anyone);
    options.sync = false;
    let store = Store::new(Volume::new(root).unwrap(), options).unwrap();
    store.prepare().unwrap();
    let files = Files::new(lp, &Cache::new(cache_bytes).unwrap());
    let stores = Stores::new(files.clone(), Default::default());
    http::create_server(with_clean_path(move |lp, path, request, response| match request.query_string() {
        Some("store") => stores.serve(lp, &store, path, request, response),
        _ => files.serve(lp, &directory, path, request, response),
    }))
}

/// How many unfinished uploads the store at `root` holds.
pub fn drafts(root: &Path) -> usize {
    std::fs::read_dir(root.join(".ringloop-drafts")).map_or(0, Iterator::count)
}
