//! What every reader does with a failure: name it, retry it, or recognise a subsystem that is not loaded.

use std::{
    io::{self, ErrorKind},
    thread,
    time::{Duration, Instant},
};

/// A read that changes keep interrupting fails once it has been tried this often and for this long.
const MIN_ATTEMPTS: usize = 3;
const MIN_RETRY_TIME: Duration = Duration::from_secs(1);
/// Dumps take kernel locks that the process making the changes needs too.
const RETRY_PAUSE: Duration = Duration::from_millis(5);

/// Puts `subject` in an error's message, and keeps its kind. The message goes into recordings, so `subject` must not
/// hold names from the node.
pub fn cannot_read(subject: &str) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("cannot read {subject}: {error}"))
}

pub fn unknown_format() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "the kernel's answer has an unknown format")
}

pub fn namespace_gone() -> io::Error {
    io::Error::new(ErrorKind::NotFound, "it no longer exists")
}

/// The error for which [`retry_on_change`] starts again.
pub fn changed_while_read() -> io::Error {
    io::Error::new(ErrorKind::Interrupted, "changes kept interrupting the read")
}

pub fn retry_on_change<T>(mut read: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let started = Instant::now();
    let mut attempts = 0;
    loop {
        attempts += 1;
        let result = read();
        let was_interrupted = result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Interrupted);
        if !was_interrupted || attempts >= MIN_ATTEMPTS && started.elapsed() >= MIN_RETRY_TIME {
            return result;
        }
        thread::sleep(RETRY_PAUSE);
    }
}

/// `None` if the file or object does not exist, as when its kernel module is not loaded.
pub fn if_exists<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interrupted_read_starts_again() {
        let mut results = [Err(changed_while_read()), Err(changed_while_read()), Ok(7)].into_iter();
        assert_eq!(retry_on_change(|| results.next().unwrap()).unwrap(), 7);
    }

    #[test]
    fn a_read_that_is_always_interrupted_fails_and_names_its_subject() {
        let error = retry_on_change::<()>(|| Err(changed_while_read())).map_err(cannot_read("the routes")).unwrap_err();
        assert_eq!(error.to_string(), "cannot read the routes: changes kept interrupting the read");
    }

    #[test]
    fn other_errors_are_not_retried_and_keep_their_kind() {
        let mut results = [Err(ErrorKind::PermissionDenied.into()), Ok(7)].into_iter();
        let error = retry_on_change(|| results.next().unwrap()).map_err(cannot_read("the routes")).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PermissionDenied);
    }
}
