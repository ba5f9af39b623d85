//! Configs as people write and save them, and the documents that describe them.

use std::collections::BTreeSet;
use std::process::Command;

use serde_json::Value;

use crate::{Home, PROGRAM, SITE, finish};

fn check(config: impl AsRef<[u8]>) -> Result<String, String> {
    let home = Home::new();
    home.write("ringloop.toml", config);
    home.write("my site é/index.html", "");
    for name in ["www/hr/a", "staff", "guests"] {
        home.write(name, "");
    }
    home.write("plain-text-users", "user:password\n");
    home.ringloop("check", &[])
}

/// Each case is a config, the line that the error points at, and words of its message.
#[track_caller]
fn assert_refused(cases: impl IntoIterator<Item = (String, usize, &'static str)>) {
    for (config, line, words) in cases {
        let said = check(&config).expect_err(&config);
        assert!(said.contains(&format!("ringloop.toml:{line}:")) && said.contains(words), "{said}");
    }
}

#[test]
fn a_config_works_as_people_save_and_type_it() {
    check(format!("\u{feff}{}", SITE.replace('\n', "\r\n"))).unwrap();
    check(SITE.replace("www", "my site é")).unwrap();
    check(SITE.replace("[\"127.0.0.1:0\"]", "\"localhost:0\"")).unwrap();
    let home = Home::new();
    for (size, bytes) in
        [("\"64 MB\"", 64_000_000), ("\"64mb\"", 64_000_000), ("\"1.5MiB\"", 3 << 19), ("2000000", 2_000_000)]
    {
        let _daemon = home.start(&format!("cache_size = {size}\n{SITE}"));
        assert_eq!(home.status()["cache_limit_bytes"], bytes);
    }
}

#[test]
fn a_mistake_is_shown_with_its_line_and_its_fix() {
    let top = |line: &str| format!("{line}\n{SITE}");
    let cases = [
        (top("wokers = 2"), 1, "did you mean `workers`?"),
        (format!("{SITE}imutable = []"), 5, "did you mean `immutable`?"),
        (format!("{SITE}workers = 2"), 5, "belongs at the top"),
        (top("access_log_format = \"jsn\""), 1, "did you mean `json`?"),
        (top("workers =\u{a0}2"), 1, "no-break space"),
        (SITE.replace("\"www\"", "“www”"), 4, "curly quotes"),
        (SITE.replace("www", ""), 4, "`dir` is empty"),
        (top("workers = 0"), 1, "from 1 to 1024"),
        (top("cache_size = \"1,5 GB\""), 1, "such as \"64 MiB\""),
        (top("[limits]\nidle_timeout = 60"), 2, "with its unit"),
        (top("[limits]\nhead_timeout = \"0s\""), 1, "`head_timeout` cannot be zero"),
        (top("access_log = \"no/such/log\""), 1, "cannot write"),
        (SITE.replace("[[site]]", "[site]"), 1, "[[site]]"),
        (SITE.replace("\"127.0.0.1:0\"", "\":80\""), 2, "\"[::]:80\""),
        (SITE.replace("www", "missing"), 4, "No such file or directory"),
        (SITE.replace("www", "ringloop.toml"), 4, "Not a directory"),
        (SITE.replace("\"/\"", "\"/static/*\""), 3, "plain prefix"),
        (SITE.replace("\"/\"", "\"static\""), 3, "start with a slash"),
        (format!("{SITE}redirect = \"/x\""), 3, "exactly one of"),
        (format!("{SITE}headers = {{ X = \"a\\nb\" }}"), 5, "line break"),
        (format!("{SITE}headers = {{ Content-Type = \"a/b\" }}"), 5, "use `types`"),
        (format!("{SITE}auth = {{ htpasswd = \"plain-text-users\" }}"), 5, "line 1 is not USER:HASH"),
        (format!("{SITE}strip_prefix = true"), 3, "applies only to a `proxy`"),
        (SITE.replace("dir = \"www", "proxy = \"localhost:3000"), 4, "such as \"http://127.0.0.1:3000\""),
        (SITE.replace("dir = \"www", "proxy = \"http://a/v1"), 4, "without a path"),
        (SITE.replace("dir = \"www\"", "proxy = []"), 4, "at least one"),
        (SITE.replace("dir", "store"), 4, "must say who may write"),
        (SITE.replace("dir", "store") + "write = \"anybody\"", 5, "did you mean `anyone`?"),
        (
            SITE.replace("dir", "store") + "write = { tokens_file = \"ringloop.toml\" }",
            5,
            "line 2 is not one token",
        ),
        (SITE.replace("dir", "store") + "write = \"anyone\"\nevict = true", 4, "needs a `max_size`"),
        (SITE.replace("dir = \"www", "write = \"anyone\"\nstore = \"missing"), 5, "cannot store in"),
        (top("limits.client_rate = 100"), 1, "such as \"100/s\""),
        (format!("{SITE}{SITE}"), 5, "site 1 already answers"),
        (
            SITE.replace("[site.route", "hosts = [\"https://example.com\"]\n[site.route"),
            3,
            "no scheme or port",
        ),
    ];
    assert_refused(cases);
    assert!(check("").unwrap_err().contains("no [[site]]"));
    assert!(check(b"\xff\xfew\0").unwrap_err().contains("not UTF-8"));
}

/// A site that has `keys` from line 3 on.
fn site(keys: &str) -> String {
    SITE.replace("[site.route", &format!("{keys}\n[site.route"))
}

/// A site with a second route, whose keys begin on line 6.
fn route(prefix: &str, keys: &str) -> String {
    format!("{SITE}[site.route.'{prefix}']\n{keys}\n")
}

/// A store at `/` with these further keys. A directory in it is served at `prefix`, behind a password.
fn store_around_guarded(keys: &str, prefix: &str) -> String {
    let guarded = format!("[site.route.'{prefix}']\ndir = 'www/hr'\nauth = {{ htpasswd = 'staff' }}");
    format!("{}write = 'anyone'\n{keys}\n{guarded}", SITE.replace("dir", "store"))
}

const TLS: &str = "tls = { cert = 'site.cert', key = 'site.key' }";

#[test]
fn habits_from_nginx_and_caddy_are_refused_with_the_fix() {
    let redirect = |target: &str| route("/v1", &format!("redirect = '{target}'"));
    let header =
        |field: &str| route("/app", &format!("proxy = 'http://127.0.0.1:9'\nheaders = {{ {field} }}"));
    let on_port = |config: String, port: &str| config.replace(":0\"", &format!(":{port}\""));
    assert_refused([
        (redirect("https://"), 6, "must name its host"),
        (redirect("https:///x"), 6, "must name its host"),
        (redirect("//"), 6, "must name its host"),
        (redirect("https://$host$request_uri"), 6, "no variables such as $host"),
        (redirect("https://example.com{uri}"), 6, "no variables such as {uri}"),
        (redirect("/new/$1"), 6, "no variables such as $1"),
        (redirect("/v1/intro"), 6, "/v1 leads to /v1/intro leads to /v1/intro/intro"),
        (redirect("/v1/"), 6, "never ends"),
        (redirect("/v2") + "[site.route.'/v2']\nredirect = '/v1?a'", 6, "never ends"),
        (
            on_port(site("hosts = ['a.test', 'www.a.test']"), "80")
                .replace("dir = \"www", "redirect = \"http://a.test"),
            5,
            "never ends",
        ),
        (route("/app", "proxy = 'http://127.0.0.1:9/'"), 6, "add `strip_prefix = true`"),
        (on_port(route("/app", "proxy = 'http://localhost:8080'"), "8080"), 6, "this site itself"),
        (route("/app", "proxy = 'http://127.0.0.1:9'\nupstream_ca = 'site.cert'"), 6, "write https://"),
        (header("Authorization = 'Bearer secret'"), 7, "would publish a secret"),
        (header("X-Forwarded-Proto = 'https'"), 7, "not to an upstream"),
        (header("Host = 'example.com'"), 7, "not to an upstream"),
        (
            header("Access-Control-Allow-Origin = '$http_origin'"),
            7,
            "$http_origin would be sent as it stands",
        ),
        (header("X-Client = '{remote_host}'"), 7, "{remote_host} would be sent as it stands"),
        (header("X-Frame-Options = 'DENY always'"), 7, "leave that word out"),
        (header("Expires = '30d'"), 7, "max-age"),
        (header("-Server = ''"), 7, "the sign"),
        (route("~ \\.php$", "dir = 'www'"), 5, "plain prefix"),
        (route("/users/{id}", "dir = 'www'"), 5, "no pattern"),
        (route("/app", "proxy_pass = 'http://127.0.0.1:9'"), 6, "use `proxy`"),
        (route("/app", "dir = 'www'\nhosts = 'a.test'"), 7, "belongs under [[site]]"),
        (route("/app", "dir = 'www'\nauth = true"), 7, "or `false` for no password"),
        (route("/app", "dir = 'www'\ntypes = { 'text/plain' = 'log' }"), 7, "the extension first"),
        (route("/app", "store = 'www'\nwrite = 'anyone'\nmax_file = 0"), 6, "leave it out for no limit"),
        (route("/app", "store = '.'\nwrite = 'anyone'"), 6, "ringloop.toml to its clients"),
        (
            format!("[limits]\nbody = 0\n{}", route("/app", "proxy = 'http://127.0.0.1:9'")),
            1,
            "does not lift",
        ),
        (format!("spool_dir = 'ringloop.toml/spool'\n{SITE}"), 1, "cannot spool"),
        (store_around_guarded("", "/elsewhere"), 4, "to its clients"),
        (store_around_guarded("auth = { htpasswd = 'guests' }", "/elsewhere"), 4, "to its clients"),
        (store_around_guarded("evict = true\nmax_size = 100", "/hr"), 4, "to its clients"),
        (site("root = 'www'"), 3, "use `dir`"),
        (site("dir = 'www'"), 3, "belongs in a route"),
        (site("hosts = '_'"), 1, "leave `hosts` out"),
        (site("tls = 'internal'"), 3, "cert = "),
        (on_port(site(""), "443"), 1, "no certificate"),
        (on_port(site(TLS), "80\", \"127.0.0.1:443"), 1, "a site of its own"),
        (
            format!(
                "trusted_proxies = '::1'\n{}",
                site("proxy_protocol = true").replace("127.0.0.1:0", "unix:s")
            ),
            2,
            "add \"unix\"",
        ),
    ]);
}

#[test]
fn what_only_looks_like_a_mistake_is_good() {
    for config in [
        route("/v1", "redirect = '/v1/intro'\n[site.route.'/v1/intro']\ndir = 'www'"),
        route("/odata", "redirect = 'https://example.com/$metadata'"),
        route("/deals", "redirect = 'https://example.com/?under=$5'"),
        store_around_guarded("", "/hr"),
        store_around_guarded("auth = { htpasswd = 'staff' }", "/elsewhere"),
        route("/cdn", "redirect = '//cdn.example.com'"),
        route("/app", "proxy = 'http://127.0.0.1:9/'\nstrip_prefix = true\nlist = false"),
        route(
            "/app",
            "dir = 'www'\nheaders = { NEL = '{\"max_age\":1}', Link-Template = '\"/{id}\"', Expires = '0' }",
        ),
        route("/app", "store = 'www'\nwrite = 'anyone'"),
        SITE.replace("dir = \"www", "proxy = \"http://127.0.0.1:9/"),
        site("hosts = 'a.test'").replace(":0", ":80").replace("dir = \"www", "redirect = \"https://a.test"),
        format!("limits.body = 0\n{SITE}"),
    ] {
        check(&config).unwrap_or_else(|error| panic!("{error}"));
    }
}

#[test]
fn a_busy_port_or_a_missing_directory_is_one_message_and_a_failure() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    for (arguments, words) in
        [(["--listen", &address], "Address already in use"), (["--", "/no/such"], "cannot serve /no/such")]
    {
        let said = finish(Command::new(PROGRAM).arg("serve").args(arguments)).unwrap_err();
        assert!(said.contains(words) && said.lines().count() == 1, "{said}");
    }
}

fn generated(what: &str) -> String {
    finish(Command::new(PROGRAM).args(["generate", what])).unwrap()
}

#[test]
fn the_shipped_schema_is_current() {
    assert!(
        generated("schema") == include_str!("../../config/ringloop.schema.json"),
        "run `ringloop generate schema` into it"
    );
    assert!(["man", "bash", "zsh", "fish"].iter().all(|what| generated(what).contains("explain")));
}

/// Each table of the manual stands under a heading, and has a key and its default in the first two cells.
#[test]
fn the_manual_has_every_key_with_its_default() {
    let (manual, schema) = (
        include_str!("../../docs/configuration.md"),
        serde_json::from_str::<Value>(&generated("schema")).unwrap(),
    );
    for (heading, table) in [
        ("Top level", ""),
        ("`[limits]`", "Limits"),
        ("`[[site]]`", "Site"),
        ("`[site.route", "Route"),
        ("`auth`", "Auth"),
        ("`tls`", "Tls"),
    ] {
        let section = manual.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
        let rows = section
            .lines()
            .filter(|line| line.starts_with("| `"))
            .map(|line| Vec::from_iter(line.split('|').map(str::trim)));
        let documented = BTreeSet::from_iter(rows.map(|cells| {
            (cells[1].replace('`', ""), cells[2].strip_prefix('`').map(|code| code.replace('`', "")))
        }));
        let properties =
            if table.is_empty() { &schema["properties"] } else { &schema["$defs"][table]["properties"] };
        let default = |property: &Value| {
            Some(property["default"].to_string()).filter(|text| !["null", "[]", "{}"].contains(&&**text))
        };
        let real =
            properties.as_object().unwrap().iter().map(|(key, property)| (key.clone(), default(property)));
        assert_eq!(documented, real.collect(), "{heading}");
    }
}

#[test]
fn every_config_that_we_show_is_good() {
    let documents = [
        include_str!("../../README.md"),
        include_str!("../../docs/configuration.md"),
        include_str!("../../docs/files.md"),
        include_str!("../../docs/operations.md"),
        include_str!("../../docs/proxy.md"),
        include_str!("../../docs/store.md"),
    ];
    let shown = documents
        .into_iter()
        .flat_map(|document| document.split("```toml\n").skip(1))
        .map(|rest| rest.split("```").next().unwrap());
    // With each setting that is commented out as an example turned on, too.
    let shipped = include_str!("../../config/ringloop.toml");
    let enabled = shipped
        .replace("\n#[", "\n[")
        .lines()
        .map(|line| {
            line.strip_prefix('#').filter(|rest| rest.starts_with(char::is_alphabetic)).unwrap_or(line)
        })
        .collect::<Vec<_>>()
        .join("\n");
    for config in shown.filter(|config| config.contains("[[site]]")).chain([shipped, &enabled]) {
        let home = Home::new();
        for path in
            config.split('"').filter(|text| ["/srv/", "/var/"].iter().any(|top| text.starts_with(top)))
        {
            std::fs::create_dir_all(home.path(&path[1..])).unwrap();
        }
        home.write("users.htpasswd", "");
        home.write("ci.tokens", "");
        std::fs::rename(home.path("site.cert"), home.path("fullchain.pem")).unwrap();
        std::fs::rename(home.path("site.key"), home.path("privkey.pem")).unwrap();
        home.write("ringloop.toml", config.replace("\"/srv/", "\"srv/").replace("\"/var/", "\"var/"));
        home.ringloop("check", &[]).unwrap_or_else(|error| panic!("{error}"));
    }
}
