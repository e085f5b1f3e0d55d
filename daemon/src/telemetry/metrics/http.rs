//! Serves `GET /metrics`. Each client has a task, so a slow one delays no other.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use nix::sys::socket::{Shutdown, shutdown};
use tokio::net::TcpListener;
use tokio::sync::{Mutex, oneshot};
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use crate::health::{Health, HealthCondition};
use crate::mailbox::Mailbox;

/// A client beyond this limit evicts the oldest, so silent clients cannot lock a scraper out.
const MAX_CLIENTS: usize = 64;
const MAX_REQUEST_BYTES: usize = 16 << 10;
/// The time limit for a whole exchange.
const TIMEOUT: Duration = Duration::from_secs(10);
/// However many clients ask, the loop gathers the metrics no more often than this.
const MIN_AGE: Duration = Duration::from_secs(1);

/// A request to the event loop for the text of the metrics.
pub type Scrape = oneshot::Sender<String>;

pub struct Endpoint {
    server: Option<Server>,
    mailbox: Mailbox<Scrape>,
}

/// Stops listening when it is dropped.
struct Server {
    address: SocketAddr,
    task: AbortHandle,
    /// Shares the task's socket, which outlives an abort until the task is next polled.
    socket: std::net::TcpListener,
}

impl Drop for Server {
    fn drop(&mut self) {
        self.task.abort();
        // This frees the port at once, for an endpoint on another address.
        let _ = shutdown(self.socket.as_raw_fd(), Shutdown::Both);
    }
}

struct Source {
    mailbox: Mailbox<Scrape>,
    latest: Mutex<Option<(Instant, Bytes)>>,
}

impl Source {
    async fn text(&self) -> Option<Bytes> {
        let mut latest = self.latest.lock().await;
        if latest.as_ref().is_none_or(|(at, _)| at.elapsed() >= MIN_AGE) {
            let (scraper, text) = oneshot::channel();
            // If the loop has ended, the sender is dropped and the wait fails.
            self.mailbox.send(scraper);
            let text = text.await.ok()?;
            *latest = Some((Instant::now(), text.into()));
        }
        latest.as_ref().map(|(_, text)| text.clone())
    }

    async fn respond(&self, request: Request<Incoming>) -> Response<Full<Bytes>> {
        let (status, body) = match (request.method(), request.uri().path()) {
            (&Method::GET | &Method::HEAD, "/metrics") => match self.text().await {
                Some(text) => (StatusCode::OK, text),
                None => (StatusCode::SERVICE_UNAVAILABLE, "the daemon is stopping\n".into()),
            },
            (_, "/metrics") => (StatusCode::METHOD_NOT_ALLOWED, "use GET\n".into()),
            _ => (StatusCode::NOT_FOUND, "there is only /metrics\n".into()),
        };
        let response =
            Response::builder().status(status).header(CONTENT_TYPE, prometheus::TEXT_FORMAT);
        response.body(Full::new(body)).expect("the header is valid")
    }
}

async fn serve(listener: TcpListener, source: Arc<Source>) {
    let mut clients = VecDeque::<AbortHandle>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of descriptors, most likely. Do not spin.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        clients.retain(|client| !client.is_finished());
        if clients.len() == MAX_CLIENTS
            && let Some(oldest) = clients.pop_front()
        {
            oldest.abort();
        }
        let source = Arc::clone(&source);
        let client = tokio::spawn(async move {
            let service =
                service_fn(|request| async { Ok::<_, Infallible>(source.respond(request).await) });
            let mut http = http1::Builder::new();
            http.keep_alive(false).half_close(true).max_buf_size(MAX_REQUEST_BYTES);
            let _ = timeout(TIMEOUT, http.serve_connection(TokioIo::new(stream), service)).await;
        });
        clients.push_back(client.abort_handle());
        // Let the task read its request before newer clients can push it out.
        tokio::task::yield_now().await;
    }
}

impl Server {
    fn open(address: SocketAddr, mailbox: Mailbox<Scrape>) -> io::Result<Self> {
        let socket = std::net::TcpListener::bind(address)?;
        socket.set_nonblocking(true)?;
        let listener = TcpListener::from_std(socket.try_clone()?)?;
        let source = Arc::new(Source { mailbox, latest: Mutex::default() });
        Ok(Self { address, task: tokio::spawn(serve(listener, source)).abort_handle(), socket })
    }
}

impl Endpoint {
    pub fn new(mailbox: Mailbox<Scrape>) -> Self {
        Self { server: None, mailbox }
    }

    /// Opens, moves or closes the endpoint.
    pub fn configure(&mut self, address: Option<SocketAddr>, health: &mut Health) {
        self.server.take_if(|server| Some(server.address) != address);
        let mut failure = None;
        if let Some(address) = address
            && self.server.is_none()
        {
            match Server::open(address, self.mailbox.clone()) {
                Ok(server) => self.server = Some(server),
                Err(error) => {
                    failure = Some(format!(
                        "cannot serve metrics on {address}: {error}; a reload tries again"
                    ));
                }
            }
        }
        health.renew(HealthCondition::MetricsEndpoint, failure);
    }
}
