//! The router, with the password layer and the redirect that a program can mount on it.

use ringloop::Builder;
use ringloop::handlers::auth::{Auth, Realm};
use ringloop::handlers::redirect::Redirect;
use ringloop::http::{Limits, Next, Route, Router};

use crate::Served;

/// Answers with its name and the path below its prefix, or else the path as it came.
fn named(name: &'static str) -> Next {
    Next::new(move |lp, request, response| {
        let rest = request.rest().map_or_else(|| format!("raw {}", request.path()), |rest| rest.to_string());
        response.send(lp, format!("{name} {rest}"));
    })
}

fn serve(router: impl FnOnce() -> Router + Send + 'static) -> Served {
    Served::with(Builder::new(), Limits::default(), |_| router().into_service().into_handler())
}

#[test]
fn a_service_gets_the_clean_path_below_its_prefix() {
    let served = serve(|| {
        Router::new()
            .mount("/a/", named("a"))
            .mount("/a/b", named("b"))
            .mount("/lax", Route::new(named("lax")).with_escaped_slashes())
            .mount("/old", Redirect::new("https://example.com").unwrap().into_route())
    });
    let mut wire = served.wire();
    let targets = ["/a", "/a/bc?d", "/x/..//a/%62/c/", "/lax/%61", "/lax/a%2Fb"];
    assert_eq!(
        targets.map(|target| wire.get(target, &[]).ok()),
        ["a ", "a /bc", "b /c/", "lax /a", "lax raw /lax/a%2Fb"]
    );
    assert_eq!(
        ["/ab", "/a/b%2Fc", "/lax/%", "/.."].map(|target| wire.get(target, &[]).status),
        [404, 400, 400, 400]
    );
    assert_eq!(wire.get("/old/a%2Fb", &[]).header("Location"), "https://example.com/old/a%2Fb");
}

#[test]
fn no_spelling_of_a_path_gets_past_a_routes_layer() {
    let tokens = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&tokens, "sesame").unwrap();
    let realm = Realm::with_tokens("Staff", vec![tokens.path().into()]).unwrap();
    let served = serve(|| {
        let guarded = Route::new(named("guarded")).layer(Auth::default().layer(realm)).guarded();
        Router::new().mount("/", Route::new(named("open")).forwarding()).mount("/Kiosk", guarded)
    });
    let mut wire = served.wire();
    assert_eq!(wire.get("/Kiosk/a", &["Authorization: Bearer sesame"]).ok(), "guarded /a");
    // The fourth has the Kelvin sign, whose lower case is a k.
    for name in ["Kiosk", "kiosk", "%4BIOSK", "%E2%84%AAiosk"] {
        for before in
            ["/", "//", "/./", "/x/../", "/x/%2e%2e/", "/x/..;/", "/;x/", "/\\", "/%2F", "/%2Fx/", "//host/"]
        {
            for after in ["", "/", "//a", "/.", ";x", "\\a", "%2Fa"] {
                let target = format!("{before}{name}{after}");
                let reply = wire.get(&target, &[]);
                // With its slashes merged, the last beginning is an ordinary segment.
                let is_elsewhere =
                    reply.text().starts_with("open /host/") || reply.text().starts_with("open raw /host/");
                assert!(
                    matches!(reply.status, 400 | 401 | 404) || is_elsewhere,
                    "{target}: {}",
                    reply.text()
                );
            }
        }
    }
}

#[test]
#[should_panic(expected = "has two routes")]
fn a_prefix_cannot_have_two_routes() {
    let _ = Router::new().mount("/a", named("first")).mount("/%61/", named("second"));
}
