//! A mock API of made-up directors, movies and reviews, for the two `best_movie` examples.

use std::io;
use std::time::Duration;

use ringloop::http::{self, Client, StatusCode};
use ringloop::{Callback, Loop};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;

#[derive(Deserialize)]
pub struct Named {
    pub id: u32,
    pub name: String,
}

#[derive(Deserialize)]
pub struct Review {
    rating: f64,
}

#[derive(Clone)]
pub struct Api {
    client: Client,
    base: String,
}

impl Api {
    /// Starts the mock on this loop.
    pub fn start(lp: &mut Loop) -> io::Result<Self> {
        let server = http::create_server(|lp, request, response| {
            let answer = match request.path() {
                "/directors" => json!([{ "id": 1, "name": "Director A" }, { "id": 2, "name": "Director B" }]),
                "/directors/2/movies" => {
                    json!([{ "id": 1, "name": "Dawn" }, { "id": 2, "name": "Noon" }, { "id": 3, "name": "Dusk" }])
                }
                "/movies/1/reviews" => json!([{ "rating": 10 }, { "rating": 4 }]),
                "/movies/2/reviews" => json!([{ "rating": 8 }, { "rating": 9 }]),
                "/movies/3/reviews" => json!([]),
                _ => return response.send_status(lp, StatusCode::NOT_FOUND),
            };
            lp.set_timeout(Duration::from_millis(10), move |lp| response.send_json(lp, &answer));
        });
        Ok(Self { client: Client::new(), base: format!("http://{}", server.listen(lp, "127.0.0.1:0")?) })
    }

    pub fn get<T: DeserializeOwned + Send + 'static>(
        &self,
        lp: &mut Loop,
        path: &str,
        done: impl Callback<io::Result<T>>,
    ) {
        self.client.get(format!("{}{path}", self.base)).fetch_json(lp, done);
    }
}

pub fn director(directors: Vec<Named>) -> io::Result<Named> {
    let wanted = std::env::args().nth(1).unwrap_or("Director B".into());
    directors
        .into_iter()
        .find(|director| director.name == wanted)
        .ok_or_else(|| io::Error::other(format!("there is no {wanted}")))
}

/// The movie with the best average, of those that have reviews.
pub fn best(movies: &[Named], reviews: &[Vec<Review>]) -> String {
    let average =
        |reviews: &[Review]| reviews.iter().map(|review| review.rating).sum::<f64>() / reviews.len() as f64;
    let rated = movies.iter().zip(reviews).filter(|(_, reviews)| !reviews.is_empty());
    let best = rated.map(|(movie, reviews)| (movie, average(reviews))).max_by(|a, b| a.1.total_cmp(&b.1));
    best.map_or("none has reviews".into(), |(movie, average)| format!("{} ({average})", movie.name))
}

/// Prints the result, and ends the loop that the mock would keep alive.
pub fn report(lp: &mut Loop, best: io::Result<String>) {
    match best {
        Ok(best) => println!("{best}"),
        Err(error) => eprintln!("{error}"),
    }
    lp.stop();
}
