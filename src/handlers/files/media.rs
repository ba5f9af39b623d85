//! Media types, from a file's extension and never from its content.

use std::collections::HashMap;
use std::path::Path;

const OPAQUE: &str = "application/octet-stream";

/// What pages load. `mime_guess` lacks some of these, or has types for them that players refuse.
fn asset_type(extension: &str) -> Option<&'static str> {
    Some(match extension {
        "js" | "mjs" | "cjs" => "text/javascript",
        "css" => "text/css",
        "json" | "map" => "application/json",
        "webmanifest" => "application/manifest+json",
        "wasm" => "application/wasm",
        "avif" => "image/avif",
        "gif" => "image/gif",
        "ico" => "image/x-icon",
        "jpg" | "jpeg" => "image/jpeg",
        "jxl" => "image/jxl",
        "png" => "image/png",
        "svg" => "image/svg+xml",
        "webp" => "image/webp",
        "otf" => "font/otf",
        "ttf" => "font/ttf",
        "woff" => "font/woff",
        "woff2" => "font/woff2",
        "m3u8" => "application/vnd.apple.mpegurl",
        "m4a" => "audio/mp4",
        "m4s" => "video/iso.segment",
        "mkv" => "video/x-matroska",
        "mp4" | "m4v" => "video/mp4",
        "mpd" => "application/dash+xml",
        "ts" => "video/mp2t",
        "vtt" => "text/vtt",
        "webm" => "video/webm",
        _ => return None,
    })
}

/// Where `mime_guess` has no type, one that has been replaced, or one for a format that is long gone.
fn mended_type(extension: &str) -> Option<&'static str> {
    Some(match extension {
        "aab" | "db" | "obj" => OPAQUE,
        "bat" | "diff" | "go" | "mod" | "org" | "patch" | "pub" | "rb" | "rs" | "rst" | "sum" => "text/plain",
        "deb" | "udeb" => "application/vnd.debian.binary-package",
        "jsonl" | "ndjson" => "application/x-ndjson",
        "m2ts" | "mts" => "video/mp2t",
        "m4b" => "audio/mp4",
        "mid" | "midi" => "audio/midi",
        "mobileconfig" => "application/x-apple-aspen-config",
        "msix" => "application/msix",
        "mvt" => "application/vnd.mapbox-vector-tile",
        "rar" => "application/vnd.rar",
        "rpm" => "application/x-rpm",
        "sqlite" | "sqlite3" => "application/vnd.sqlite3",
        "stl" => "model/stl",
        "tgz" => "application/gzip",
        "toml" => "application/toml",
        "usdz" => "model/vnd.usdz+zip",
        "vcf" => "text/vcard",
        "wgsl" => "text/wgsl",
        "whl" | "nupkg" => "application/zip",
        "xml" | "xsd" | "xsl" | "xslt" => "application/xml",
        "yaml" | "yml" => "application/yaml",
        "zst" => "application/zstd",
        _ => return None,
    })
}

/// Files without an extension whose readers insist on a type.
fn named_type(path: &Path) -> Option<&'static str> {
    Some(match path.file_name()?.to_str()? {
        "apple-app-site-association" => "application/json",
        "openid-configuration" | "oauth-authorization-server" | "webauthn" | "client" | "server"
            if path.starts_with(".well-known") =>
        {
            "application/json"
        }
        _ => return None,
    })
}

/// How much of a text decides whether it is called UTF-8.
pub(super) const CHARSET_SAMPLE_BYTES: u64 = 4 << 10;

/// Whether a file of `size` bytes that begins with `start` is UTF-8, as far as the sample goes.
pub(super) fn begins_as_utf8(start: &[u8], size: u64) -> bool {
    let sample = &start[..start.len().min(CHARSET_SAMPLE_BYTES as usize)];
    // The sample may end within a character.
    str::from_utf8(sample).err().is_none_or(|error| error.error_len().is_none() && size > sample.len() as u64)
}

/// Whether the name is that of an image that is stored in gzip, and that browsers show only if told so.
pub(super) fn is_svgz(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svgz"))
}

fn extension(path: &Path) -> String {
    path.extension().and_then(|extension| extension.to_str()).unwrap_or_default().to_ascii_lowercase()
}

/// Whether the name is that of a script, a style, an image or the like.
pub(super) fn is_asset(path: &Path) -> bool {
    asset_type(&extension(path)).is_some()
}

#[derive(Clone, Copy)]
pub(super) struct MediaType<'a>(&'a str);

impl<'a> MediaType<'a> {
    pub fn of(path: &Path, overrides: &'a HashMap<String, String>) -> Self {
        let extension = extension(path);
        let known = overrides.get(&extension).map(String::as_str).or_else(|| match extension.as_str() {
            "" => named_type(path),
            known => asset_type(known).or_else(|| mended_type(known)),
        });
        Self(known.or_else(|| mime_guess::from_ext(&extension).first_raw()).unwrap_or(OPAQUE))
    }

    pub fn inert(self) -> Self {
        if ["html", "javascript", "ecmascript", "jscript", "livescript"]
            .iter()
            .any(|code| self.0.contains(code))
        {
            Self("text/plain")
        } else {
            self
        }
    }

    pub fn as_str(&self) -> &'a str {
        self.0
    }

    /// Whether it is a text that has no parameters yet.
    pub fn takes_charset(&self) -> bool {
        self.0.starts_with("text/") && !self.0.contains(';')
    }

    fn essence(&self) -> &str {
        self.0.split(';').next().unwrap_or_default().trim()
    }

    pub fn is_html(&self) -> bool {
        self.essence() == "text/html"
    }

    pub fn gains_by_compression(&self) -> bool {
        const ENDINGS: [&str; 11] =
            ["json", "xml", "javascript", "wasm", "ttf", "otf", "icon", "bmp", "mpegurl", "yaml", "toml"];
        self.0.starts_with("text/") || ENDINGS.iter().any(|ending| self.essence().ends_with(ending))
    }

    /// A file of unknown type is not compressed here, but its owner may know that it gains.
    pub fn may_have_siblings(&self) -> bool {
        self.gains_by_compression() || self.0 == OPAQUE
    }
}
