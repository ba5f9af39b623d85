use std::io;
use std::os::unix::fs::PermissionsExt;

use ringloop::flow::Handle;
use ringloop::fs::{self, Change, File, Mode};
use ringloop::{is_cancelled, os_error, stream};
use tempfile::tempdir;

use crate::outcome;
use crate::support::noise;

#[test]
fn files_and_directories_are_made_listed_renamed_and_removed() {
    let top = tempdir().unwrap();
    let (inner, a, b) = (top.path().join("x/y"), top.path().join("x/a"), top.path().join("x/b"));
    outcome(|lp, done| fs::create_dir_all(lp, &inner, done)).unwrap();
    outcome(|lp, done| fs::write_file(lp, &a, "text", done)).unwrap();
    outcome(|lp, done| fs::rename(lp, &a, &b, done)).unwrap();
    assert_eq!(outcome(|lp, done| fs::read_file(lp, &b, done)).unwrap(), b"text");
    assert_eq!(outcome(|lp, done| fs::metadata(lp, &b, done)).unwrap().len(), 4);
    let entries = outcome(|lp, done| fs::read_dir(lp, top.path().join("x"), done)).unwrap();
    assert_eq!(
        Vec::from_iter(entries.iter().map(|entry| (entry.name.to_str().unwrap(), entry.file_type.is_dir()))),
        [("b", false), ("y", true)]
    );
    outcome(|lp, done| fs::remove_file(lp, &b, done)).unwrap();
    outcome(|lp, done| fs::remove_dir(lp, &inner, done)).unwrap();
    assert!(!b.exists() && !inner.exists());
}

#[test]
fn a_file_that_reports_no_size_is_read_whole() {
    assert!(
        outcome(|lp, done| fs::read_to_string(lp, "/proc/self/status", done)).unwrap().contains("Threads:")
    );
}

#[test]
fn an_error_names_its_path_and_keeps_its_number() {
    let errors = [
        outcome(|lp, done| fs::read_file(lp, "/no/such", done)).unwrap_err(),
        outcome(|lp, done| fs::open(lp, "/no/such", Mode::Write, done)).err().unwrap(),
        outcome(|lp, done| fs::rename(lp, "/no/such", "/no/other", done)).unwrap_err(),
        outcome(|lp, done| fs::save(lp, "/no/such", "text", done)).unwrap_err(),
    ];
    for error in errors {
        assert!(error.to_string().contains("/no/such"), "{error}");
        assert_eq!((error.kind(), os_error(&error)), (io::ErrorKind::NotFound, Some(libc::ENOENT)));
    }
}

#[test]
#[ignore = "needs 2 GiB of memory"]
fn a_file_of_two_gibibytes_is_read_whole() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(2 << 30).unwrap();
    assert_eq!(outcome(|lp, done| fs::read_file(lp, file.path(), done)).unwrap().len(), 2 << 30);
}

#[test]
fn a_file_too_large_to_read_whole_is_refused_at_once() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len((2 << 30) + 1).unwrap();
    assert_eq!(
        outcome(|lp, done| fs::read_file(lp, file.path(), done)).unwrap_err().kind(),
        io::ErrorKind::FileTooLarge
    );
}

#[test]
fn an_open_file_is_written_and_read_at_offsets() {
    let top = tempdir().unwrap();
    let path = top.path().join("file");
    let task = async move |handle: Handle| {
        let file: File = handle.call(|lp, done| fs::open(lp, path, Mode::Update, done)).await?;
        let [a, b, c, d] = [(); 4].map(|()| file.clone());
        handle.call(move |lp, done| a.write_at(lp, 5 << 30, "far out", done)).await?;
        handle.call(move |lp, done| b.sync(lp, done)).await?;
        let size = handle.call(move |lp, done| c.metadata(lp, done)).await?.len();
        let tail = handle.call(move |lp, done| d.read_at(lp, (5 << 30) + 4, 100, done)).await?;
        let beyond = handle.call(move |lp, done| file.read_at(lp, size, 100, done)).await?;
        io::Result::Ok((size, tail, beyond))
    };
    assert_eq!(outcome(|lp, done| lp.spawn(task, done)).unwrap(), ((5 << 30) + 7, "out".into(), "".into()));
}

#[test]
fn a_file_is_streamed_to_another() {
    let (top, content) = (tempdir().unwrap(), noise(3_000_001, 1));
    let (from, to) = (top.path().join("from"), top.path().join("to"));
    std::fs::write(&from, &content).unwrap();
    let reader = outcome(|lp, done| fs::open(lp, from, Mode::Read, done)).unwrap().into_reader();
    let writer = outcome(|lp, done| fs::open(lp, &to, Mode::CreateNew, done)).unwrap().into_writer();
    assert_eq!(outcome(|lp, done| reader.pipe(lp, writer, done)).unwrap(), 3_000_001);
    assert!(std::fs::read(to).unwrap() == content);
}

#[test]
fn a_read_from_a_silent_pipe_can_be_cancelled() {
    let (silent, _writer) = io::pipe().unwrap();
    let error = outcome(|lp, done| {
        let reading = File::adopt(silent, "pipe").into_reader().collect(lp, 10, done);
        lp.set_timeout(std::time::Duration::from_millis(5), move |lp| assert!(lp.cancel(reading)));
    });
    assert!(is_cancelled(&error.unwrap_err()));
}

#[test]
fn a_save_replaces_a_file_whole_or_not_at_all() {
    let top = tempdir().unwrap();
    let path = top.path().join("file");
    std::fs::write(&path, "old").unwrap();
    std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).unwrap();
    let failed = outcome(|lp, done| {
        let (writer, reader) = stream::channel();
        writer.write(lp, "half of", |_, _dropped_unfinished| ());
        fs::save(lp, &path, reader, done);
    });
    assert_eq!(failed.unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    assert_eq!((std::fs::read(&path).unwrap(), top.path().read_dir().unwrap().count()), (b"old".into(), 1));

    assert_eq!(outcome(|lp, done| fs::save(lp, &path, "newer", done)).unwrap(), 5);
    assert_eq!(
        (std::fs::read(&path).unwrap(), path.metadata().unwrap().permissions().mode() & 0o777),
        (b"newer".into(), 0o600)
    );
}

#[test]
fn a_watch_on_a_file_outlives_its_replacement_and_ends_with_its_directory() {
    let top = tempdir().unwrap();
    let (path, (sender, changes)) = (top.path().join("file"), std::sync::mpsc::channel());
    std::fs::write(&path, "").unwrap();
    let (watched, mut top) = (path.clone(), Some(top));
    let on_change = move |_: &mut _, change: io::Result<Change>| {
        if let Some(top) = top.take() {
            std::fs::write(top.path().join("draft"), "1").unwrap();
            std::fs::rename(top.path().join("draft"), &watched).unwrap();
            io::Write::write_all(&mut std::fs::File::options().append(true).open(&watched).unwrap(), b"2")
                .unwrap();
        }
        sender.send(change.map_err(|error| error.kind())).unwrap();
    };
    ringloop::run(|lp| _ = fs::watch(lp, &path, on_change)).unwrap();
    let expected =
        [Change::Ready, Change::Created(path.clone()), Change::Modified(path.clone()), Change::Removed(path)]
            .map(Ok);
    assert_eq!(Vec::from_iter(changes), [&expected[..], &[Err(io::ErrorKind::NotFound)]].concat());
}

#[test]
fn a_write_to_a_full_pipe_can_be_cancelled() {
    let (_unread, writer) = io::pipe().unwrap();
    let error = outcome(|lp, done| {
        let writing = File::adopt(writer, "pipe").write(lp, vec![0; 8 << 20], done);
        lp.set_timeout(std::time::Duration::from_millis(20), move |lp| assert!(lp.cancel(writing)));
    });
    assert!(is_cancelled(&error.unwrap_err()));
}

#[test]
fn a_disk_runs_more_jobs_than_its_depth_and_survives_those_that_go_wrong() {
    use ringloop::fs::{Disk, Io, Version};

    let directory = tempfile::tempdir().unwrap();
    let root = directory.path().canonicalize().unwrap();
    let content = crate::support::noise(100_000, 1);
    std::fs::write(root.join("file"), &content).unwrap();
    std::os::unix::fs::symlink("file", root.join("link")).unwrap();
    for disk in [Disk::local, Disk::threaded] {
        let (sender, results) = std::sync::mpsc::channel();
        ringloop::run(|lp| {
            let disk = disk();
            let fails_with = |text: &'static str| {
                move |_: &mut ringloop::Loop, result: std::io::Result<std::io::Result<()>>| {
                    let error = result.flatten().unwrap_err().to_string();
                    assert!(error.contains(text), "{error}");
                }
            };
            let link = root.join("link");
            disk.run(
                lp,
                async |io: Io| Version::open(&io, link).await.map(drop),
                fails_with("symbolic links"),
            );
            disk.run(lp, async |_| panic!("on purpose"), fails_with("on purpose"));
            disk.run(lp, async |_| std::future::pending().await, fails_with("awaited something other"));
            for start in 0..1000 {
                let path = root.join("file");
                let sender = sender.clone();
                let read =
                    async move |io: Io| Version::open(&io, path).await?.read(&io, start..start + 100).await;
                disk.run(lp, read, move |_, bytes| {
                    sender.send((start as usize, bytes.flatten().unwrap())).unwrap()
                });
            }
        })
        .unwrap();
        assert_eq!(
            results.try_iter().filter(|(start, bytes)| content[*start..][..100] == *bytes).count(),
            1000
        );
    }
}
