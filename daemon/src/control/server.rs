//! Accepts clients and speaks Varlink with them. Each has a task, so a slow one delays no other.

use std::fs::{self, Permissions};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use hugepaged_api::{
    AnyMethod, BadCall, Error, INTERFACE, INTERFACE_DESCRIPTION, Method, RawCall, ServiceMethod,
};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{sleep, timeout};
use zlink::connection::ReadConnection;
use zlink::varlink_service::Error as VarlinkError;
use zlink::{Connection, Reply};

use super::transport::{MAX_REQUEST_BYTES, Reader, Transport, Writer};
use super::{Call, Caller, Responder, Response};
use crate::event_loop::{Mailbox, Message};

/// For root, and again for all others together, who therefore cannot lock root out.
const MAX_CLIENTS: usize = 64;
/// How long a client may take to send a request, or to accept a reply.
const TIMEOUT: Duration = Duration::from_secs(30);

pub struct Listener {
    socket: UnixListener,
    path: PathBuf,
}

impl Listener {
    pub fn bind(path: &Path) -> anyhow::Result<Self> {
        if let Ok(existing) = path.symlink_metadata() {
            ensure!(existing.file_type().is_socket(), "it exists and is not a socket");
            ensure!(
                std::os::unix::net::UnixStream::connect(path).is_err(),
                "another daemon listens there"
            );
            fs::remove_file(path)?;
        }
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        let listener = Self { socket: UnixListener::bind(path)?, path: path.into() };
        // What a caller may do follows from its credentials.
        fs::set_permissions(path, Permissions::from_mode(0o666))?;
        Ok(listener)
    }

    pub async fn accept(&self) -> UnixStream {
        loop {
            match self.socket.accept().await {
                Ok((stream, _)) => return stream,
                // Out of descriptors, most likely. Do not spin.
                Err(_) => sleep(Duration::from_millis(100)).await,
            }
        }
    }

    /// Never returns.
    pub async fn serve(&self, mailbox: Mailbox) {
        let [for_root, for_others] = [(); 2].map(|()| Arc::new(Semaphore::new(MAX_CLIENTS)));
        loop {
            let stream = self.accept().await;
            let Ok(peer) = stream.peer_cred() else { continue };
            let caller = Caller { uid: peer.uid() };
            let seats = if caller.is_privileged() { &for_root } else { &for_others };
            let seat = Arc::clone(seats).try_acquire_owned();
            let mut client = Client::new(stream, caller, mailbox.clone());
            tokio::spawn(async move {
                match seat {
                    Ok(_seat) => while client.serve_one().await.is_some() {},
                    Err(_) => drop(
                        client
                            .fail(format!("there are more clients than the limit of {MAX_CLIENTS}"))
                            .await,
                    ),
                }
            });
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Its methods return `None` when the connection is to end.
struct Client {
    calls: ReadConnection<Reader>,
    replies: Writer,
    caller: Caller,
    mailbox: Mailbox,
    /// The current call wants no reply.
    oneway: bool,
}

impl Client {
    fn new(stream: UnixStream, caller: Caller, mailbox: Mailbox) -> Self {
        let (calls, replies) = Connection::new(Transport(stream)).split();
        Self { calls, replies: replies.into_write_half(), caller, mailbox, oneway: false }
    }

    async fn serve_one(&mut self) -> Option<()> {
        self.oneway = false;
        let call = match timeout(TIMEOUT, self.calls.receive_call::<RawCall>()).await.ok()? {
            Ok((call, _)) => call,
            Err(zlink::Error::BufferOverflow) => {
                return self
                    .fail(format!(
                        "the request is longer than the limit of {MAX_REQUEST_BYTES} bytes"
                    ))
                    .await;
            }
            Err(zlink::Error::Json(error)) => {
                return self.fail(format!("the request is not a Varlink call: {error}")).await;
            }
            Err(_) => return None,
        };
        self.oneway = call.oneway();
        let refusal = match call.method().parse() {
            Ok(AnyMethod::Control(method)) => return self.forward(method, call.more()).await,
            Ok(AnyMethod::Service(method)) => return self.describe(method).await,
            Err(BadCall::MethodNotFound(name)) => {
                VarlinkError::MethodNotFound { method: name.into() }
            }
            Err(BadCall::InvalidParameter(name)) => {
                VarlinkError::InvalidParameter { parameter: name.into() }
            }
        };
        self.send(refusal).await
    }

    async fn describe(&mut self, method: ServiceMethod) -> Option<()> {
        match method {
            ServiceMethod::GetInfo {} => {
                let info = json!({
                    "vendor": "hugepaged",
                    "product": "hugepaged",
                    "version": env!("CARGO_PKG_VERSION"),
                    "url": "",
                    "interfaces": [INTERFACE],
                });
                self.reply(info).await
            }
            ServiceMethod::GetInterfaceDescription { interface } if interface == INTERFACE => {
                self.reply(json!({ "description": INTERFACE_DESCRIPTION })).await
            }
            ServiceMethod::GetInterfaceDescription { interface } => {
                self.send(VarlinkError::InterfaceNotFound { interface: interface.into() }).await
            }
        }
    }

    async fn forward(&mut self, method: Method, wants_progress: bool) -> Option<()> {
        let (responder, mut responses) = mpsc::unbounded_channel();
        let call = Call {
            caller: self.caller,
            method,
            responder: Responder { responses: responder, wants_progress },
        };
        self.mailbox.send(Message::Called(call)).ok()?;
        loop {
            match responses.recv().await? {
                Response::Progress(parameters) if wants_progress => {
                    self.send(Reply::new(Some(parameters)).set_continues(Some(true))).await?
                }
                Response::Progress(_) => {}
                Response::Receipt(receipt) => drop(receipt),
                Response::Last(Ok(parameters)) => return self.reply(parameters).await,
                Response::Last(Err(error)) => return self.send(error).await,
            }
        }
    }

    async fn reply(&mut self, parameters: Value) -> Option<()> {
        self.send(Reply::new(Some(parameters))).await
    }

    /// Takes a reply or an error.
    async fn send(&mut self, message: impl Serialize) -> Option<()> {
        if self.oneway {
            return Some(());
        }
        timeout(TIMEOUT, self.replies.send(&message)).await.ok()?.ok()
    }

    async fn fail(&mut self, message: String) -> Option<()> {
        self.send(Error::Failed { message }).await;
        None
    }
}
