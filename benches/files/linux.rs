use cpu_time::ProcessTime;
use maypole::{Access, Context, Error, EventLoop, FileId, Handler, Result};
use std::io::SeekFrom;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt};
use tokio::sync::{mpsc, oneshot};

const CLIENTS: usize = 32;
const RECORD: usize = 128;
const BLOCK: usize = 4096;
const BLOCKS: u64 = 16 * 1024;
const ROUNDS: usize = 7;

#[derive(Clone, Copy, PartialEq)]
enum Work {
    Append,
    /// Ours gathers the records by hand too, as both peers always do.
    BatchedAppend,
    Read,
}

impl Work {
    fn count(self) -> usize {
        CLIENTS * if self == Self::Read { 3000 } else { 500 }
    }
}

fn random_offset() -> u64 {
    fastrand::u64(..BLOCKS) * BLOCK as u64
}

struct Clients {
    work: Work,
    path: PathBuf,
    started: usize,
    ended: usize,
}

type Done = (FileId, Result<(), Error>);

impl Clients {
    /// How many operations one result stands for.
    fn batch(&self) -> usize {
        if self.work == Work::BatchedAppend { CLIENTS } else { 1 }
    }

    fn start_one(&mut self, cx: &mut Context<Done>, file: FileId) -> Result {
        self.started += self.batch();
        if self.work != Work::Read {
            cx.append(file, vec![1; RECORD * self.batch()])?;
            cx.sync_file(file, move |result| (file, result))?;
        } else {
            cx.read_at(file, random_offset(), BLOCK, move |read| {
                (file, read.map(|block| assert_eq!(block.len(), BLOCK)))
            })?;
        }
        Ok(())
    }
}

impl Handler<Done> for Clients {
    fn on_start(&mut self, cx: &mut Context<Done>) -> Result {
        let file = cx.open_file(&self.path, Access::Write)?;
        (0..CLIENTS / self.batch()).try_for_each(|_| self.start_one(cx, file))
    }

    fn on_message(&mut self, cx: &mut Context<Done>, (file, result): Done) -> Result {
        result?;
        self.ended += self.batch();
        if self.started < self.work.count() {
            self.start_one(cx, file)?;
        } else if self.ended == self.work.count() {
            cx.stop();
        }
        Ok(())
    }
}

fn maypole(work: Work, path: &Path) -> Result<Duration> {
    let start = ProcessTime::now();
    let mut event_loop = EventLoop::new()?;
    event_loop.spawn(Clients { work, path: path.into(), started: 0, ended: 0 });
    event_loop.run()?;
    Ok(start.elapsed())
}

/// One task writes and syncs all that has come meanwhile.
async fn commit(path: PathBuf, mut requests: mpsc::UnboundedReceiver<([u8; RECORD], oneshot::Sender<()>)>) -> Result {
    let mut file = tokio::fs::File::options().append(true).create(true).open(path).await?;
    let mut batch = Vec::new();
    while requests.recv_many(&mut batch, CLIENTS).await > 0 {
        file.write_all(batch.iter().map(|(record, _)| *record).collect::<Vec<_>>().as_flattened()).await?;
        file.sync_data().await?;
        batch.drain(..).try_for_each(|(_, done)| done.send(())).map_err(|()| "a client has gone")?;
    }
    Ok(())
}

async fn client(work: Work, path: PathBuf, log: mpsc::UnboundedSender<([u8; RECORD], oneshot::Sender<()>)>) -> Result {
    let mut file = if work == Work::Read { Some(tokio::fs::File::open(path).await?) } else { None };
    for _ in 0..work.count() / CLIENTS {
        if let Some(file) = &mut file {
            file.seek(SeekFrom::Start(random_offset())).await?;
            file.read_exact(&mut vec![0; BLOCK]).await?;
        } else {
            let (done, synced) = oneshot::channel();
            log.send(([1; RECORD], done))?;
            synced.await?;
        }
    }
    Ok(())
}

fn tokio(work: Work, path: &Path) -> Result<Duration> {
    let start = ProcessTime::now();
    tokio::runtime::Builder::new_current_thread().build()?.block_on(async {
        let (log, requests) = mpsc::unbounded_channel();
        let mut tasks = tokio::task::JoinSet::new();
        for _ in 0..CLIENTS {
            tasks.spawn(client(work, path.into(), log.clone()));
        }
        drop(log);
        tasks.spawn(commit(path.into(), requests));
        tasks.join_all().await.into_iter().collect::<Result>()
    })?;
    Ok(start.elapsed())
}

const LIBUV: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/libuv-files");

fn libuv(work: Work, path: &Path) -> Result<Duration> {
    let mode = if work == Work::Read { "read" } else { "append" };
    let output = Command::new(LIBUV).arg(mode).arg(path).arg(work.count().to_string()).output()?;
    Ok(Duration::from_nanos(String::from_utf8(output.stdout)?.trim().parse()?))
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub fn main() -> Result {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/compare/peers/libuv_files.c");
    if !Command::new("cc").args(["-O2", source, "-luv", "-o", LIBUV]).status()?.success() {
        return Err("libuv needs a C compiler and its headers, which are `libuv1-dev` on Debian".into());
    }
    println!("| Work | maypole, µs | ÷ tokio::fs | ÷ libuv |\n|---|---|---|---|");
    let works = [
        (Work::Append, "append and sync 128 B"),
        (Work::BatchedAppend, "the same, batched by hand"),
        (Work::Read, "read 4 KiB at random"),
    ];
    for (work, name) in works {
        let mut rounds = Vec::new();
        for _ in 0..ROUNDS {
            let mut costs = Vec::new();
            for run in [maypole, tokio, libuv] {
                let file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR"))?;
                if work == Work::Read {
                    std::fs::write(&file, vec![1; BLOCKS as usize * BLOCK])?;
                }
                costs.push(run(work, file.path())?.as_secs_f64() * 1e6 / work.count() as f64);
            }
            rounds.push(costs);
        }
        let ours = median(rounds.iter().map(|costs| costs[0]).collect());
        let [tokio, libuv] = [1, 2].map(|peer| median(rounds.iter().map(|costs| costs[0] / costs[peer]).collect()));
        println!("| {name} | {ours:.1} | {tokio:.2} | {libuv:.2} |");
    }
    Ok(())
}
