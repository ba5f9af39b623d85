//! A director's best movie, by callbacks: the directors, then the movies, then all the reviews at once.
//!
//! `cargo run --example best_movie [DIRECTOR]`

mod movie_api;

use movie_api::{Api, Named, best, director, report};
use ringloop::{Loop, flow};

fn find_director(lp: &mut Loop, api: Api) {
    api.clone().get(lp, "/directors", |lp, directors| match directors.and_then(director) {
        Ok(director) => list_movies(lp, api, &director),
        Err(error) => report(lp, Err(error)),
    });
}

fn list_movies(lp: &mut Loop, api: Api, director: &Named) {
    api.clone().get(lp, &format!("/directors/{}/movies", director.id), |lp, movies| match movies {
        Ok(movies) => rate(lp, api, movies),
        Err(error) => report(lp, Err(error)),
    });
}

fn rate(lp: &mut Loop, api: Api, movies: Vec<Named>) {
    flow::parallel(
        lp,
        Vec::from_iter(movies.iter().map(|movie| movie.id)),
        8,
        move |lp, id, done| api.get(lp, &format!("/movies/{id}/reviews"), done),
        move |lp, reviews| report(lp, reviews.map(|reviews| best(&movies, &reviews))),
    );
}

fn main() -> std::io::Result<()> {
    ringloop::run(|lp| match Api::start(lp) {
        Ok(api) => find_director(lp, api),
        Err(error) => report(lp, Err(error)),
    })
}
