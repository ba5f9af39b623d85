//! What to tell someone who has mistyped a key, misplaced it, or written it as for nginx or Caddy.

use serde::de::DeserializeOwned;

/// Directives of nginx and Caddy, and what takes their place.
const FOREIGN_KEYS: &[(&[&str], &str)] = &[
    (&["server", "sites"], "begin a site with `[[site]]`"),
    (&["location", "handle", "handle_path", "routes"], "begin a route with `[site.route.\"/prefix\"]`"),
    (&["server_name", "domain", "domains"], "use `hosts`"),
    (&["port", "bind"], "use `listen`, as in `listen = \"[::]:80\"`"),
    (&["root", "alias", "file_server"], "use `dir` in a route; it takes the route's prefix off the path"),
    (&["index"], "a directory's index is always index.html"),
    (&["try_files"], "use `spa = true` or `extensionless = true`"),
    (&["autoindex", "browse"], "use `list = true`"),
    (&["proxy_pass", "reverse_proxy", "upstream", "upstreams"], "use `proxy` in a route"),
    (&["proxy_set_header", "header_up"], "Host, X-Forwarded-* and Upgrade are passed on by default"),
    (&["proxy_read_timeout"], "use `upstream_timeout`"),
    (&["proxy_buffering", "proxy_request_buffering", "flush_interval"], "use `buffer = false`"),
    (&["return", "redir", "rewrite"], "use `redirect` in a route"),
    (&["add_header"], "use `headers`, as in `headers = { Referrer-Policy = \"same-origin\" }`"),
    (&["expires"], "use `immutable`, or Cache-Control in `headers`"),
    (&["gzip", "gzip_static", "brotli", "encode"], "files are compressed by default; see `compress`"),
    (&["ssl", "ssl_certificate", "ssl_certificate_key"], "use `tls = { cert = \"...\", key = \"...\" }`"),
    (&["http2"], "a site with `tls` always speaks HTTP/2"),
    (
        &["auth_basic", "auth_basic_user_file", "basic_auth", "basicauth"],
        "use `auth = { htpasswd = \"...\" }`",
    ),
    (&["client_max_body_size"], "use `body` under `[limits]`"),
    (&["keepalive_timeout"], "use `idle_timeout` under `[limits]`"),
    (&["limit_req", "rate_limit"], "use `client_rate` under `[limits]`"),
    (&["set_real_ip_from"], "use `trusted_proxies`"),
    (&["worker_processes"], "use `workers`, or leave it out for one on each CPU"),
];

/// The tables that a key may belong to: how each begins, and how to say so.
const TABLES: [(&str, &str); 4] = [
    ("", "at the top of the file, before the first [table]"),
    ("[limits]", "under [limits]"),
    ("[[site]]", "under [[site]], before its first route"),
    ("[[site]]\n[site.route.a]", "in a route, such as [site.route.\"/\"]"),
];

/// Improves on serde's message about a `Config`. That names the unknown word and then all the known ones,
/// each in backticks.
pub(super) fn explain<Config: DeserializeOwned>(message: &str) -> String {
    if message == "invalid type: map, expected a sequence" {
        return "a site begins with [[site]], in double brackets".into();
    }
    let mut words = message.split('`').skip(1).step_by(2);
    let Some(typed) = words.next().filter(|_| message.starts_with("unknown ")) else { return message.into() };
    let kind = if message.starts_with("unknown field") { "key" } else { "value" };
    if kind == "key" {
        let is_in = |table: &str| {
            let trial = toml::from_str::<Config>(&format!("{table}\n{typed:?} = [[]]"));
            trial.is_err_and(|error| !error.message().contains("unknown"))
        };
        if let Some((_, place)) = TABLES.iter().find(|(table, _)| is_in(table)) {
            return format!("`{typed}` belongs {place}");
        }
        if let Some((_, advice)) = FOREIGN_KEYS.iter().find(|(keys, _)| keys.contains(&typed)) {
            return format!("unknown key `{typed}`; {advice}");
        }
    }
    let likeness = |known: &str| strsim::jaro_winkler(&typed.to_lowercase(), known);
    match words.max_by(|a, b| likeness(a).total_cmp(&likeness(b))).filter(|nearest| likeness(nearest) > 0.75)
    {
        Some(nearest) => format!("unknown {kind} `{typed}`; did you mean `{nearest}`?"),
        None => message.replacen("field", kind, 1).replacen("variant", kind, 1),
    }
}

/// Names a character in `line` that came with text pasted from a page, and looks like the one that is wanted.
pub(super) fn pasted_character(line: &str) -> Option<&'static str> {
    line.chars().find_map(|character| match character {
        '“' | '”' | '‘' | '’' => Some("this line has curly quotes; type straight ones"),
        _ if character.is_whitespace() && !character.is_ascii() => {
            Some("this line has a no-break space or the like; type an ordinary one")
        }
        _ => None,
    })
}

/// The first words of nginx's variables and Caddy's placeholders, up to a `_` or a dot. Any other word may be
/// meant as text, as in `/$metadata` or a URI template.
const VARIABLES: [&str; 24] = [
    "arg", "args", "client", "cookie", "document", "env", "header", "host", "hostname", "hostport", "http",
    "https", "is", "labels", "path", "proxy", "query", "re", "remote", "request", "scheme", "server",
    "upstream", "uri",
];

/// Returns the first variable in `text` that nginx or Caddy would fill in, and ringloop would send as it stands.
pub fn foreign_variable(text: &str) -> Option<&str> {
    text.match_indices(['$', '{']).find_map(|(start, mark)| {
        let after = &text[start + 1..];
        let is_name = |c: char| c.is_ascii_alphanumeric() || c == '_' || (mark == "{" && ".-".contains(c));
        let name = &after[..after.find(|c| !is_name(c)).unwrap_or(after.len())];
        let is_capture = mark == "$"
            && text[..start].ends_with('/')
            && name.len() == 1
            && name.starts_with(|c: char| c.is_ascii_digit());
        let is_known = is_capture || VARIABLES.contains(&name.split(['_', '.']).next()?);
        let closed = if mark == "{" { after[name.len()..].starts_with('}').then_some(1)? } else { 0 };
        is_known.then(|| &text[start..start + 1 + name.len() + closed])
    })
}
