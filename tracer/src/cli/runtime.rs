//! The process's one tokio runtime.

use std::io;

use tokio::runtime::{Builder, Runtime};

/// A command's own work runs on the main thread, and may block it. The one worker thread serves the API server's
/// connections and the timers meanwhile.
pub fn start() -> io::Result<Runtime> {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    avoid_name_service_modules();
    // A node has a socket for each pod, and the plugin two for each node. With the usual limit, fewer would do.
    let _ = rlimit::increase_nofile_limit(1 << 16);
    // The worker looks at the timers after every task, so that a long list from the API cannot delay reading events.
    Builder::new_multi_thread().worker_threads(1).event_interval(1).enable_all().build()
}

/// A static binary would load the name service modules of another glibc, and can crash in them.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn avoid_name_service_modules() {
    use std::ffi::{c_char, c_int};

    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, sources: *const c_char) -> c_int;
    }
    // SAFETY: both strings end in NUL, and no other thread exists yet that could be looking a name up.
    unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
}
