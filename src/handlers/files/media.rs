//! Media types, from a file's extension and never from its content.

use std::borrow::Cow;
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

fn extension(path: &Path) -> String {
    path.extension().and_then(|extension| extension.to_str()).unwrap_or_default().to_ascii_lowercase()
}

/// Whether the name is that of a script, a style, an image or the like.
pub(super) fn is_asset(path: &Path) -> bool {
    asset_type(&extension(path)).is_some()
}

pub(super) struct MediaType<'a>(&'a str);

impl<'a> MediaType<'a> {
    pub fn of(path: &Path, overrides: &'a HashMap<String, String>) -> Self {
        let extension = extension(path);
        let known = overrides.get(&extension).map(String::as_str).or_else(|| asset_type(&extension));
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

    pub fn header_value(&self) -> Cow<'a, str> {
        if self.0.starts_with("text/") && !self.0.contains(';') {
            format!("{}; charset=utf-8", self.0).into()
        } else {
            self.0.into()
        }
    }

    fn essence(&self) -> &str {
        self.0.split(';').next().unwrap_or_default().trim()
    }

    pub fn is_html(&self) -> bool {
        self.essence() == "text/html"
    }

    pub fn gains_by_compression(&self) -> bool {
        const ENDINGS: [&str; 10] =
            ["json", "xml", "javascript", "wasm", "ttf", "otf", "icon", "bmp", "mpegurl", "yaml"];
        self.0.starts_with("text/") || ENDINGS.iter().any(|ending| self.essence().ends_with(ending))
    }

    /// A file of unknown type is not compressed here, but its owner may know that it gains.
    pub fn may_have_siblings(&self) -> bool {
        self.gains_by_compression() || self.0 == OPAQUE
    }
}
