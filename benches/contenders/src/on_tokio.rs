//! On one thread, which is tokio's cheapest.

use std::convert::Infallible;

use http_body_util::{BodyExt, Empty, Full};
use hyper::body::Bytes;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::{ANY_PORT, FETCHES_EACH, HELLO, READS_EACH, TIMERS, WIDTH, delay};

pub fn run<T>(main: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(main)
}

/// Runs the tasks at once, and counts them.
async fn all(tasks: impl Iterator<Item = impl Future<Output = ()> + Send + 'static>) -> usize {
    let handles = Vec::from_iter(tasks.map(tokio::spawn));
    let count = handles.len();
    for handle in handles {
        handle.await.unwrap();
    }
    count
}

pub async fn read(directory: &str) -> usize {
    let reader = async |path: String| {
        for _ in 0..READS_EACH {
            assert_eq!(tokio::fs::read(&path).await.unwrap().len(), 1024);
        }
    };
    all((0..WIDTH).map(|file| reader(format!("{directory}/{file}")))).await * READS_EACH
}

pub async fn timers() -> usize {
    all((0..TIMERS).map(|timer| tokio::time::sleep(delay(timer)))).await
}

pub async fn fetch(address: &str) -> usize {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    let client = Client::builder(TokioExecutor::new()).build::<_, Empty<Bytes>>(connector);
    let fetcher = async |client: Client<_, _>, url: hyper::Uri| {
        for _ in 0..FETCHES_EACH {
            assert_eq!(client.get(url.clone()).await.unwrap().collect().await.unwrap().to_bytes(), HELLO);
        }
    };
    all((0..WIDTH).map(|_| fetcher(client.clone(), format!("http://{address}/").parse().unwrap()))).await
        * FETCHES_EACH
}

async fn serve<F: Future<Output: Send> + Send + 'static>(connection: impl Fn(TcpStream) -> F) {
    let listener = TcpListener::bind(ANY_PORT).await.unwrap();
    println!("{}", listener.local_addr().unwrap());
    while let Ok((stream, _)) = listener.accept().await {
        stream.set_nodelay(true).unwrap();
        tokio::spawn(connection(stream));
    }
}

/// With hyper's default settings, or with `pipeline_flush`, which it calls experimental.
pub async fn hello(pipeline_flush: bool) {
    let answer = async |_| {
        let response = hyper::Response::builder().header("Content-Type", "text/plain");
        Ok::<_, Infallible>(response.body(Full::new(Bytes::from_static(HELLO.as_bytes()))).unwrap())
    };
    let mut builder = hyper::server::conn::http1::Builder::new();
    builder.pipeline_flush(pipeline_flush);
    serve(|stream| builder.serve_connection(TokioIo::new(stream), hyper::service::service_fn(answer))).await;
}

pub async fn echo() {
    let echo = async |mut stream: TcpStream| {
        let mut buffer = vec![0; 16 << 10];
        while let Ok(count @ 1..) = stream.read(&mut buffer).await
            && stream.write_all(&buffer[..count]).await.is_ok()
        {}
    };
    serve(echo).await;
}
