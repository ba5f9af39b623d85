//! What a certificate says, read without judging its version or its extensions.

use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use x509_parser::certificate::X509Certificate;
use x509_parser::extensions::GeneralName;

/// What a certificate says of itself.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Certificate {
    /// The hosts and addresses that it is for: its alternative names, or else its common name.
    pub names: Vec<String>,
    /// The end of its validity.
    pub expires: SystemTime,
}

impl Certificate {
    pub(super) fn new(parsed: &X509Certificate<'_>) -> Self {
        let seconds = parsed.validity().not_after.timestamp().try_into().unwrap_or(0);
        Self { names: names(parsed), expires: SystemTime::UNIX_EPOCH + Duration::from_secs(seconds) }
    }
}

pub(super) fn parse(der: &[u8]) -> Option<X509Certificate<'_>> {
    x509_parser::parse_x509_certificate(der).ok().map(|(_, parsed)| parsed)
}

pub(super) fn names(parsed: &X509Certificate<'_>) -> Vec<String> {
    match parsed.subject_alternative_name() {
        Ok(Some(names)) => names.value.general_names.iter().filter_map(host).collect(),
        Ok(None) => {
            let common = parsed.subject().iter_common_name().filter_map(|name| name.as_str().ok());
            common.map(|name| name.escape_debug().to_string()).collect()
        }
        Err(_) => Vec::new(),
    }
}

fn host(name: &GeneralName<'_>) -> Option<String> {
    match *name {
        GeneralName::DNSName(host) => Some(host.escape_debug().to_string()),
        GeneralName::IPAddress(bytes) => {
            let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
            let address = v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from));
            address.ok().map(|address| address.to_string())
        }
        _ => None,
    }
}
