//! What is asked of the servers.

use crate::load::Protocol::{self, H2, Plain, Tls};
use crate::tree::{self, Tree};

/// Sites, or routes, where there are many.
pub const MANY: usize = 1000;
pub const SLOW_BYTES: usize = 8192;
const EACH: &[Protocol] = &[Plain, Tls, H2];

/// How a server must be set up.
#[derive(Clone, Copy, PartialEq)]
pub enum Site {
    Files,
    Logged,
    Spa,
    Listing {
        changing: bool,
    },
    Password,
    ManySites,
    ManyRoutes,
    /// With a tenth of the pages' size for ringloop's cache.
    SmallCache,
    /// Without the caches that would serve outdated files.
    Changing,
    /// No name is asked for twice.
    Scanned,
    SlowDisk,
    Proxy,
    /// Without syncing, which the peers do not do.
    Store,
}

#[derive(Clone)]
pub struct Ask {
    pub method: &'static str,
    pub host: String,
    pub path: String,
    pub statuses: &'static [u16],
    /// The file that the body must be, or the part of it, and that part's length.
    pub body: Option<(String, std::ops::Range<usize>)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Manner {
    KeepAlive,
    Pipelined,
    NewConnection,
    /// With the tag that the server gives.
    Conditional,
    /// With a random end to each path.
    Scan,
    Upload(usize),
    WebSocket,
}

pub struct Scenario {
    pub name: &'static str,
    pub site: Site,
    pub protocols: &'static [Protocol],
    pub asks: Vec<Ask>,
    pub headers: Vec<(&'static str, String)>,
    pub manner: Manner,
    pub connections: usize,
    /// The size of every reply. With plain files, the floor responder then takes part.
    pub size: Option<usize>,
}

fn ask(path: impl Into<String>, statuses: &'static [u16]) -> Ask {
    Ask { method: "GET", host: "localhost".into(), path: path.into(), statuses, body: None }
}

fn scenario(name: &'static str, site: Site, asks: impl IntoIterator<Item = Ask>) -> Scenario {
    let asks = asks.into_iter().collect();
    Scenario {
        name,
        site,
        protocols: EACH,
        asks,
        headers: Vec::new(),
        manner: Manner::KeepAlive,
        connections: 128,
        size: None,
    }
}

/// As a browser sends them for an image.
fn browser_headers() -> Vec<(&'static str, String)> {
    let fixed = [
        (
            "user-agent",
            "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0.0.0 Safari/537.36",
        ),
        ("accept", "image/avif,image/webp,image/apng,image/svg+xml,image/*,*/*;q=0.8"),
        ("accept-encoding", "gzip, deflate, br, zstd"),
        ("accept-language", "en-GB,en;q=0.9,de;q=0.8"),
        ("referer", "https://localhost/articles/2027/a-page-with-a-long-name"),
        ("sec-ch-ua", "\"Chromium\";v=\"140\", \"Not=A?Brand\";v=\"24\""),
        ("sec-ch-ua-mobile", "?0"),
        ("sec-ch-ua-platform", "\"Linux\""),
        ("sec-fetch-dest", "image"),
        ("sec-fetch-mode", "no-cors"),
        ("sec-fetch-site", "same-origin"),
        ("priority", "u=2, i"),
    ];
    fixed
        .map(|(name, value)| (name, value.into()))
        .into_iter()
        .chain([("cookie", format!("session={}", "0a1b2c3d".repeat(60)))])
        .collect()
}

pub fn slow_readers() -> Scenario {
    let asks = (0..1000).map(|_| ask(format!("/slow/{}", fastrand::u32(2..)), &[200]));
    Scenario { connections: 16, ..scenario("", Site::SlowDisk, asks) }
}

/// The first is also the one for the sweep of workers.
pub fn all(tree: &Tree) -> Vec<Scenario> {
    let file = |name: String| {
        let length = std::fs::metadata(tree.root().join(&name[1..])).unwrap().len() as usize;
        Ask { body: Some((name.clone(), 0..length)), ..ask(name, &[200]) }
    };
    let sized = |name, size: usize| Scenario {
        size: Some(size),
        ..scenario(name, Site::Files, [file(format!("/{size}.bin"))])
    };
    let small = |name, site| Scenario { site, size: None, ..sized(name, 1 << 10) };
    let plain = |scenario| Scenario { protocols: &[Plain], ..scenario };
    let header = |name, value: &str| vec![(name, value.to_owned())];
    let proxied =
        |name, size| Scenario { size: Some(size), ..scenario(name, Site::Proxy, [ask("/", &[200])]) };
    let upload = |name, size, names: usize| {
        let put = |number| Ask { method: "PUT", ..ask(format!("/{}/{number}", number % 16), &[201, 204]) };
        Scenario {
            manner: Manner::Upload(size),
            connections: names / 32 + 1,
            ..plain(scenario(name, Site::Store, (0..names).map(put)))
        }
    };
    let mut dice = fastrand::Rng::with_seed(2);
    let zipf = Vec::from_iter(
        (0..30_000).map(|_| file(Tree::page((tree::PAGES as f64).powf(dice.f64()) as usize - 1))),
    );
    let range = |number: usize| Ask {
        statuses: &[206],
        body: Some((format!("/{number}.bin"), 500_000..565_536)),
        ..ask(format!("/{number}.bin"), &[])
    };
    let ranged = |name, size| Scenario {
        headers: header("range", "bytes=500000-565535"),
        ..scenario(name, Site::Files, [range(size)])
    };
    let listings = (0..tree::LISTINGS).map(|number| ask(format!("/listed/{number}/"), &[200]));
    let one = file("/1024.bin".into());
    vec![
        sized("1k", 1 << 10),
        plain(Scenario { manner: Manner::Pipelined, connections: 64, ..sized("1k-pipelined", 1 << 10) }),
        Scenario {
            manner: Manner::NewConnection,
            protocols: &[Plain, Tls],
            connections: 32,
            ..small("1k-new-connection", Site::Files)
        },
        Scenario { connections: 1, ..sized("1k-alone", 1 << 10) },
        plain(small("1k-logged", Site::Logged)),
        sized("16k", 16 << 10),
        Scenario { connections: 16, ..sized("1m", 1 << 20) },
        Scenario { connections: 4, size: None, ..sized("64m", 64 << 20) },
        Scenario { headers: browser_headers(), ..small("browser", Site::Files) },
        Scenario { manner: Manner::Conditional, ..scenario("304", Site::Files, [ask("/16384.bin", &[304])]) },
        scenario("404", Site::Files, [ask("/missing.bin", &[404])]),
        plain(Scenario {
            manner: Manner::Scan,
            ..scenario(
                "404-scan",
                Site::Scanned,
                (0..20).map(|number| ask(format!("/pages/{number}/"), &[404])),
            )
        }),
        ranged("range", 1 << 20),
        ranged("range-large", 64 << 20),
        Scenario { connections: 16, ..scenario("listing", Site::Listing { changing: false }, listings) },
        // Nothing can be kept or shared.
        plain(Scenario {
            connections: 1,
            ..scenario("listing-changing", Site::Listing { changing: true }, [ask("/changing/", &[200])])
        }),
        Scenario {
            headers: header("accept", "text/html"),
            ..scenario(
                "spa",
                Site::Spa,
                (0..MANY).map(|number| Ask {
                    path: format!("/users/{number}/posts"),
                    ..file("/index.html".into())
                }),
            )
        },
        Scenario { headers: header("authorization", tree::CREDENTIALS), ..small("password", Site::Password) },
        scenario(
            "sites",
            Site::ManySites,
            (0..MANY).map(|number| Ask { host: format!("site{number}.test"), ..one.clone() }),
        ),
        scenario(
            "routes",
            Site::ManyRoutes,
            (0..MANY).map(|number| Ask { path: format!("/route{number}/1024.bin"), ..one.clone() }),
        ),
        scenario("tree", Site::Files, zipf),
        scenario(
            "tree-10x",
            Site::SmallCache,
            (0..tree::PAGES).map(|number| file(Tree::page(number * 7919 % tree::PAGES))),
        ),
        Scenario {
            size: Some(1 << 10),
            ..scenario(
                "changing",
                Site::Changing,
                (0..tree::CHANGING).map(|number| ask(format!("/changing/{number}.bin"), &[200])),
            )
        },
        plain(Scenario { connections: 8, ..small("slow-disk", Site::SlowDisk) }),
        proxied("proxy-1k", 1 << 10),
        Scenario { connections: 16, ..proxied("proxy-1m", 1 << 20) },
        Scenario { manner: Manner::WebSocket, protocols: &[Plain, Tls], ..proxied("websocket", 0) },
        upload("upload-4k", 4 << 10, 1000),
        upload("upload-1g", 1 << 30, 1),
    ]
}
