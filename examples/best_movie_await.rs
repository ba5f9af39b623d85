//! `best_movie` again, by `await`.
//!
//! `cargo run --example best_movie_await [DIRECTOR]`

mod movie_api;

use std::io;

use movie_api::{Api, Named, best, director, report};
use ringloop::flow::{Handle, Promise};
use serde::de::DeserializeOwned;

fn get<T: DeserializeOwned + Send>(handle: Handle, api: &Api, path: String) -> Promise<io::Result<T>> {
    let api = api.clone();
    handle.call(move |lp, done| api.get(lp, &path, done))
}

async fn best_movie(handle: Handle, api: Api) -> io::Result<String> {
    let director = director(get(handle, &api, "/directors".into()).await?)?;
    let movies: Vec<Named> = get(handle, &api, format!("/directors/{}/movies", director.id)).await?;
    let reviews = movies.iter().map(|movie| get(handle, &api, format!("/movies/{}/reviews", movie.id)));
    Ok(best(&movies, &Promise::all(reviews).await?))
}

fn main() -> io::Result<()> {
    ringloop::run(|lp| match Api::start(lp) {
        Ok(api) => lp.spawn(|handle| best_movie(handle, api), report),
        Err(error) => report(lp, Err(error)),
    })
}
