//! Why the kernel would not give us a ring, and what to do about it.

use std::io;

pub(super) fn explain(error: io::Error) -> io::Error {
    #[expect(clippy::disallowed_methods, reason = "the loop did not start")]
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let advice =
        advise(error.raw_os_error(), &read("/proc/sys/kernel/io_uring_disabled"), &read("/proc/self/status"));
    io::Error::new(error.kind(), format!("cannot set up io_uring: {error}{advice}"))
}

fn advise(errno: Option<i32>, disabled: &str, status: &str) -> &'static str {
    let filtered = status.lines().any(|line| line.split_whitespace().eq(["Seccomp:", "2"]));
    match (errno, disabled.trim()) {
        (Some(libc::EPERM), "2") => "; it is turned off. Allow it with `sysctl kernel.io_uring_disabled=0`",
        (Some(libc::EPERM), "1") => {
            "; it is reserved for one group. Add this user to the group in `sysctl kernel.io_uring_group`, \
             or allow it for all with `sysctl kernel.io_uring_disabled=0`"
        }
        (Some(libc::EPERM | libc::ENOSYS), _) if filtered => {
            "; a seccomp filter refuses it, as the default ones of Docker and containerd do. \
             Allow io_uring_setup, io_uring_enter and io_uring_register in the profile, as ringloop's seccomp.json does"
        }
        (Some(libc::EPERM | libc::EACCES), _) => {
            "; a security policy refuses it. Allow io_uring for this program in SELinux or AppArmor"
        }
        (Some(libc::ENOSYS | libc::EINVAL), _) => "; it needs Linux 6.1 or later, built with CONFIG_IO_URING",
        (Some(libc::ENOMEM), _) => {
            "; the limit on locked memory may be too low. Raise it with `ulimit -l` or LimitMEMLOCK="
        }
        (Some(libc::EMFILE), _) => "; raise the limit on open files with `ulimit -n` or LimitNOFILE=",
        _ => "",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_errno_is_told_apart_by_its_cause() {
        let refused = |disabled, status| advise(Some(libc::EPERM), disabled, status);
        assert!(refused("2\n", "").contains("turned off"));
        assert!(refused("1\n", "").contains("io_uring_group"));
        assert!(refused("0\n", "Name:\tx\nSeccomp:\t2\n").contains("seccomp"));
        assert!(refused("0\n", "Seccomp:\t0\n").contains("SELinux"));
    }
}
