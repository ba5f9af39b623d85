use compio::BufResult;
use compio::io::{AsyncRead, AsyncWriteExt};
use compio::net::{TcpListener, TcpStream};
use compio::runtime::{Runtime, spawn};

use crate::{ANY_PORT, READS_EACH, WIDTH};

pub fn run<T>(main: impl Future<Output = T>) -> T {
    Runtime::new().unwrap().block_on(main)
}

pub async fn read(directory: &str) -> usize {
    let reader = async |path: String| {
        for _ in 0..READS_EACH {
            assert_eq!(compio::fs::read(&path).await.unwrap().len(), 1024);
        }
    };
    for task in Vec::from_iter((0..WIDTH).map(|file| spawn(reader(format!("{directory}/{file}"))))) {
        task.await.unwrap();
    }
    WIDTH * READS_EACH
}

async fn echo_to(mut stream: TcpStream) {
    let mut buffer = Vec::with_capacity(16 << 10);
    while let BufResult(Ok(1..), filled) = stream.read(buffer).await
        && let BufResult(Ok(()), sent) = stream.write_all(filled).await
    {
        buffer = sent;
        buffer.clear();
    }
}

pub async fn echo() {
    let listener = TcpListener::bind(ANY_PORT).await.unwrap();
    println!("{}", listener.local_addr().unwrap());
    while let Ok((stream, _)) = listener.accept().await {
        stream.set_nodelay(true).unwrap();
        spawn(echo_to(stream)).detach();
    }
}
