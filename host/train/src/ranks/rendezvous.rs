//! How ranks find each other. The first listens, and leaves its address and a secret in the run
//! folder, in a file that only its user can read. Each other rank connects twice: for messages,
//! and for the collectives of CPU ranks.

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, TcpListener, TcpStream, ToSocketAddrs};
use std::path::Path;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use recipec_plan::{Code, Problem, Problems, Result};
use recipec_store::files::IoContext;
use serde::{Deserialize, Serialize};

use super::{Place, wire};

const FILE: &str = ".rendezvous";
const POLL: Duration = Duration::from_millis(10);
const GREETING_TIME: Duration = Duration::from_secs(10);

/// To one other rank: for messages, and for numbers.
pub(super) type Connections = [TcpStream; 2];

#[derive(Serialize, Deserialize)]
struct Invitation {
    job: String,
    host: String,
    port: u16,
    secret: String,
}

#[derive(Serialize, Deserialize)]
struct Greeting {
    secret: String,
    rank: usize,
    /// Which of the rank's two connections this is.
    connection: usize,
    ranks: usize,
    fingerprint: String,
}

pub(super) struct Rendezvous<'a> {
    pub place: &'a Place,
    pub folder: &'a Path,
    /// Stands for all that the ranks must agree on.
    pub fingerprint: &'a str,
    pub patience: Duration,
}

impl Rendezvous<'_> {
    /// For the first rank: the connections to the others, in their order.
    pub fn admit(&self) -> Result<Vec<Connections>> {
        let path = self.folder.join(FILE);
        let chosen = env::var("RECIPEC_ADDRESS").ok().filter(|address| !address.is_empty());
        let (listener, invitation) = self.listen(chosen.clone()).map_err(|error| {
            let place =
                chosen.map(|address| format!(" at `{address}`, which RECIPEC_ADDRESS names"));
            let message = format!("rank 0 cannot listen{}: {error}", place.unwrap_or_default());
            Problem::error(Code::RankFailed, message)
                .hint("set RECIPEC_ADDRESS to an address of the machine that runs rank 0")
        })?;
        let publish = || {
            let mut file = tempfile::NamedTempFile::with_prefix_in(
                recipec_store::files::TEMPORARY_PREFIX,
                self.folder,
            )?;
            file.write_all(&serde_json::to_vec(&invitation)?)?;
            file.persist(&path).map_err(io::Error::from)
        };
        publish().or_cannot("write", &path)?;
        let admitted = self.greet_all(&listener, &invitation.secret);
        _ = fs::remove_file(&path);
        admitted
    }

    fn listen(&self, chosen: Option<String>) -> io::Result<(TcpListener, Invitation)> {
        let (listener, host) = match chosen {
            _ if self.place.local_ranks == self.place.ranks => {
                (TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?, Ipv4Addr::LOCALHOST.to_string())
            }
            Some(address) => (TcpListener::bind((&*address, 0))?, address),
            None => {
                let name = sysinfo::System::host_name().map_err(io::Error::other)?;
                (TcpListener::bind((IpAddr::from(Ipv4Addr::UNSPECIFIED), 0))?, name)
            }
        };
        listener.set_nonblocking(true)?;
        let job = self.place.job.clone();
        let port = listener.local_addr()?.port();
        let secret = format!("{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?);
        Ok((listener, Invitation { job, host, port, secret }))
    }

    fn greet_all(&self, listener: &TcpListener, secret: &str) -> Result<Vec<Connections>> {
        let ranks = self.place.ranks;
        let deadline = Instant::now() + self.patience;
        let mut seats: Vec<[Option<TcpStream>; 2]> = (1..ranks).map(|_| [None, None]).collect();
        let (greeted, greetings) = mpsc::channel();
        while seats.iter().flatten().any(Option::is_none) {
            if Instant::now() > deadline {
                let absent = (1..).zip(&seats).filter(|(_, seat)| seat[1].is_none());
                let absent =
                    Vec::from_iter(absent.map(|(rank, _): (usize, _)| rank.to_string())).join(", ");
                return Err(
                    self.timed_out(&format!("these of the {ranks} ranks did not join: {absent}"))
                );
            }
            // A thread for each, so that a stranger who says nothing holds nobody up.
            while let Ok((stream, _)) = listener.accept() {
                let greeted = greeted.clone();
                _ = thread::Builder::new().spawn(move || {
                    stream
                        .set_nonblocking(false)
                        .and_then(|()| prepare(&stream, Some(GREETING_TIME)))
                        .ok()?;
                    let greeting: Greeting = wire::receive_first(&stream).ok()?;
                    greeted.send((greeting, stream)).ok()
                });
            }
            let Ok((greeting, stream)) = greetings.recv_timeout(POLL) else { continue };
            if greeting.secret != secret {
                continue;
            }
            let seat = seats.get_mut(greeting.rank.wrapping_sub(1));
            let seat = seat
                .and_then(|seat| seat.get_mut(greeting.connection))
                .filter(|seat| seat.is_none());
            let is_alike = greeting.fingerprint == self.fingerprint && greeting.ranks == ranks;
            _ = wire::send(&stream, &(is_alike && seat.is_some()));
            match seat {
                Some(seat) if is_alike => *seat = prepare(&stream, None).ok().map(|()| stream),
                _ => return Err(refusal(greeting.rank)),
            }
        }
        Ok(seats
            .into_iter()
            .filter_map(|[messages, numbers]| Some([messages?, numbers?]))
            .collect())
    }

    /// For the other ranks: the connections to the first.
    pub fn join(&self) -> Result<Connections> {
        let deadline = Instant::now() + self.patience;
        let mut obstacle = format!("{} did not appear", self.folder.join(FILE).display());
        while Instant::now() <= deadline {
            // The file may not be there yet, or be left from a run that was killed.
            match self.greet(0).and_then(|messages| Ok((messages, self.greet(1)?))) {
                Ok((messages, numbers)) => return Ok([messages, numbers]),
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
                    return Err(refusal(self.place.rank));
                }
                // The first rank removes it when it gives up, which is not why it was not reached.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => obstacle = error.to_string(),
            }
            thread::sleep(5 * POLL);
        }
        Err(self.timed_out(&format!("rank {} did not reach rank 0: {obstacle}", self.place.rank)))
    }

    fn greet(&self, connection: usize) -> io::Result<TcpStream> {
        // Listing the folder makes a network file system look again.
        _ = fs::read_dir(self.folder).map(Iterator::count);
        let Invitation { job, host, port, secret } =
            serde_json::from_slice(&fs::read(self.folder.join(FILE))?)?;
        if job != self.place.job {
            return Err(io::Error::other("the run folder is another job's"));
        }
        let unreachable = |error| io::Error::other(format!("{host}:{port}: {error}"));
        let mut attempts = (&*host, port)
            .to_socket_addrs()
            .map_err(unreachable)?
            .map(|address| TcpStream::connect_timeout(&address, GREETING_TIME));
        let first = attempts.next().unwrap_or(Err(io::ErrorKind::NotFound.into()));
        let stream = first
            .or_else(|error| attempts.find_map(io::Result::ok).ok_or(error))
            .map_err(unreachable)?;
        prepare(&stream, Some(GREETING_TIME))?;
        let Place { rank, ranks, .. } = self.place;
        let fingerprint = self.fingerprint.to_owned();
        wire::send(
            &stream,
            &Greeting { secret, rank: *rank, connection, ranks: *ranks, fingerprint },
        )?;
        match wire::receive_first(&stream)? {
            true => prepare(&stream, None).map(|()| stream),
            false => Err(io::ErrorKind::InvalidInput.into()),
        }
    }

    fn timed_out(&self, what: &str) -> Problems {
        let message = format!("in {} s, {what}", self.patience.as_secs());
        let hint = format!(
            "{} must start the same command for every rank, with `--out` on a file system that they \
             share; RECIPEC_ADDRESS names rank 0's address, and `parallel.stall_seconds` the time",
            self.place.launcher
        );
        Problem::error(Code::RankFailed, message).hint(hint).into()
    }
}

fn prepare(stream: &TcpStream, patience: Option<Duration>) -> io::Result<()> {
    stream.set_nodelay(true).and_then(|()| stream.set_read_timeout(patience))
}

fn refusal(rank: usize) -> Problems {
    let message = format!(
        "rank {rank} was refused: it differs from rank 0 in its plan, settings or release, or came twice"
    );
    Problem::error(Code::RankFailed, message)
        .hint("start every rank once, with the same recipec and the same command")
        .into()
}
