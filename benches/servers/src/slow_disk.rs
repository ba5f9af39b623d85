//! A filesystem on which each open and each read takes 20 ms. Every name that is a number is a file.

use std::ffi::OsStr;
use std::path::Path;
use std::time::{Duration, SystemTime};

use fuser::{
    FileAttr, FileHandle, FileType, FopenFlags, INodeNo, LockOwner, OpenFlags, ReplyAttr, ReplyData,
    ReplyEntry, ReplyOpen, Request,
};

use crate::scenarios::SLOW_BYTES;

const KEPT: Duration = Duration::from_secs(60);

struct SlowDisk;

pub fn mount(path: &Path) -> fuser::BackgroundSession {
    let mut config = fuser::Config::default();
    config.acl = fuser::SessionACL::All;
    fuser::spawn_mount(SlowDisk, path, &config).expect("FUSE")
}

fn slowly(reply: impl FnOnce() + Send + 'static) {
    std::thread::spawn(|| {
        std::thread::sleep(Duration::from_millis(20));
        reply();
    });
}

fn attributes(ino: INodeNo) -> FileAttr {
    let ([atime, mtime, ctime, crtime], [uid, gid, rdev, blksize, flags]) =
        ([SystemTime::UNIX_EPOCH; 4], [0; 5]);
    let (kind, size) =
        (if ino == INodeNo::ROOT { FileType::Directory } else { FileType::RegularFile }, SLOW_BYTES as u64);
    FileAttr {
        ino,
        size,
        blocks: 0,
        atime,
        mtime,
        ctime,
        crtime,
        kind,
        perm: 0o755,
        nlink: 1,
        uid,
        gid,
        rdev,
        blksize,
        flags,
    }
}

impl fuser::Filesystem for SlowDisk {
    fn lookup(&self, _: &Request, _: INodeNo, name: &OsStr, reply: ReplyEntry) {
        match name.to_string_lossy().parse() {
            Ok(number) => reply.entry(&KEPT, &attributes(INodeNo(number)), fuser::Generation(0)),
            Err(_) => reply.error(fuser::Errno::ENOENT),
        }
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        reply.attr(&KEPT, &attributes(ino));
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        slowly(|| reply.opened(FileHandle(0), FopenFlags::empty()));
    }

    fn read(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        slowly(move || reply.data(&vec![0; SLOW_BYTES.saturating_sub(offset as usize).min(size as usize)]));
    }
}
