//! Collectives for CPU ranks. All numbers go through the first rank, which adds them in the ranks'
//! order. It is for rehearsing: it is simple and exact, not fast.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use candle_core::{DType, Device, Error, Result, Tensor};
use recipec_ops::{Collective, Collectives, Pending};

const CHUNK: usize = 1 << 18;

type Request = (Collective, Tensor, Sender<Result<()>>);

/// Like NCCL, it works beside the computation, so a missing wait shows here too.
pub(super) struct SocketCollectives(Sender<Request>);

struct Worker {
    rank: usize,
    ranks: usize,
    /// To all other ranks for the first, and to the first for the others.
    streams: Vec<TcpStream>,
}

impl SocketCollectives {
    pub fn new([rank, ranks]: [usize; 2], streams: Vec<TcpStream>) -> Self {
        let (sender, requests) = mpsc::channel::<Request>();
        let worker = Worker { rank, ranks, streams };
        thread::spawn(move || {
            for (collective, buffer, done) in requests {
                let result = worker.run(collective, &buffer);
                if let Err(Error::Io(_)) = result {
                    // A rank has gone. The watch knows why, and ends the process.
                    thread::sleep(Duration::from_secs(5));
                }
                _ = done.send(result);
            }
        });
        Self(sender)
    }
}

impl Collectives for SocketCollectives {
    fn start(&self, collective: Collective, buffer: &Tensor) -> Result<Pending> {
        let (done, result) = mpsc::channel();
        self.0.send((collective, buffer.clone(), done)).map_err(Error::msg)?;
        Ok(Pending::new(move || result.recv().map_err(Error::wrap)?))
    }
}

fn send(mut stream: &TcpStream, numbers: &[f32]) -> Result<()> {
    let bytes: Vec<_> = numbers.iter().map(|number| number.to_le_bytes()).collect();
    Ok(stream.write_all(bytes.as_flattened())?)
}

fn receive(mut stream: &TcpStream, len: usize) -> Result<Vec<f32>> {
    let mut bytes = vec![[0; 4]; len];
    stream.read_exact(bytes.as_flattened_mut())?;
    Ok(bytes.into_iter().map(f32::from_le_bytes).collect())
}

/// Words travel as the numbers with their bits.
fn numbers_of(tensor: &Tensor) -> Result<Vec<f32>> {
    match tensor.dtype() {
        DType::U32 => Ok(tensor.to_vec1()?.into_iter().map(f32::from_bits).collect()),
        _ => tensor.to_dtype(DType::F32)?.to_vec1(),
    }
}

fn tensor_of(numbers: Vec<f32>, dtype: DType) -> Result<Tensor> {
    match dtype {
        DType::U32 => Tensor::from_iter(numbers.into_iter().map(f32::to_bits), &Device::Cpu),
        _ => Tensor::new(numbers, &Device::Cpu)?.to_dtype(dtype),
    }
}

impl Worker {
    fn run(&self, collective: Collective, buffer: &Tensor) -> Result<()> {
        let part = buffer.elem_count() / self.ranks;
        self.require_same_request(&[collective as u8 as f32, part as f32])?;
        for owner in 0..self.ranks {
            let gives = |rank| collective != Collective::AllGather || rank == owner;
            let gets = |rank| match collective {
                Collective::AllReduce => true,
                Collective::ReduceScatter => rank == owner,
                Collective::AllGather => rank != owner,
            };
            for start in (0..part).step_by(CHUNK) {
                let chunk = buffer.narrow(0, owner * part + start, CHUNK.min(part - start))?;
                let own = gives(self.rank).then(|| numbers_of(&chunk)).transpose()?;
                if let Some(result) = self.combine(own, chunk.elem_count(), gives, gets)? {
                    chunk.slice_set(&tensor_of(result, chunk.dtype())?, 0, 0)?;
                }
            }
        }
        Ok(())
    }

    /// The sum of what the ranks give, for those that get it.
    fn combine(
        &self,
        own: Option<Vec<f32>>,
        len: usize,
        gives: impl Fn(usize) -> bool,
        gets: impl Fn(usize) -> bool,
    ) -> Result<Option<Vec<f32>>> {
        if self.rank > 0 {
            own.iter().try_for_each(|own| send(&self.streams[0], own))?;
            return gets(self.rank).then(|| receive(&self.streams[0], len)).transpose();
        }
        let others = || (1..).zip(&self.streams);
        // A gather adds nothing, and so keeps every bit.
        let mut sum = own;
        for (_, stream) in others().filter(|(rank, _)| gives(*rank)) {
            let part = receive(stream, len)?;
            match &mut sum {
                Some(sum) => sum.iter_mut().zip(part).for_each(|(sum, part)| *sum += part),
                None => sum = Some(part),
            }
        }
        let sum = sum.unwrap_or_default();
        others().filter(|(rank, _)| gets(*rank)).try_for_each(|(_, stream)| send(stream, &sum))?;
        Ok(gets(0).then_some(sum))
    }

    /// NCCL would hang, or mix up numbers, where this fails.
    fn require_same_request(&self, own: &[f32]) -> Result<()> {
        if self.rank > 0 {
            return send(&self.streams[0], own);
        }
        for stream in &self.streams {
            if receive(stream, own.len())? != own {
                candle_core::bail!("the ranks started different collectives");
            }
        }
        Ok(())
    }
}
