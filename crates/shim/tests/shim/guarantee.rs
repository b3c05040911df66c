//! Many processes borrow, free, crash, stop and are resized at random, with a thread for each share.
//! The seed fixes each thread's choices, though not how the threads interleave.

use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use aliquot_fuzz::{Rng, fuzz};
use aliquot_shim::{Limits, ResizeError, Shim};

use crate::container::Container;
use crate::gpu::CONTEXT_MIB;
use crate::orders::{LONGEST_WAIT, OUT_OF_MEMORY, Process, bookable_mib, elastic, fixed, h100};

const SHARES: u64 = 9;
const STEPS: u32 = 100;
const FIRST_MIB: u64 = 8192;
const MOST_MIB: u64 = 49_152;
/// A process that has decided to end may still be alive this long after its share has stopped borrowing.
const DYING_TIME: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
enum Habit {
    Fixed,
    /// It may borrow, and never does.
    Careful,
    Greedy,
}

struct Member {
    process: Process,
    held: Vec<u64>,
    is_stopped: bool,
    seen_alive: Instant,
}

/// One share, with what it should hold by the test's own count.
struct Share<'a> {
    claim: String,
    container: &'a Container,
    habit: Habit,
    memory: u64,
    members: Vec<Member>,
    last_borrowed: Option<Instant>,
    /// How long each call within the guarantee took.
    waits: Vec<Duration>,
}

impl Habit {
    fn of(index: u64) -> Self {
        [Self::Fixed, Self::Careful, Self::Greedy][usize::try_from(index % 3).unwrap()]
    }

    fn limits(self, mib: u64) -> Limits {
        match self {
            Self::Fixed => fixed(mib),
            _ => elastic(mib, MOST_MIB),
        }
    }
}

impl Share<'_> {
    fn used(&self) -> u64 {
        let of = |member: &Member| CONTEXT_MIB + member.held.iter().sum::<u64>();
        self.members.iter().map(of).sum()
    }

    fn may_have_been_ended(&self, seen_alive: Instant) -> bool {
        (self.last_borrowed).is_some_and(|last| seen_alive < last + DYING_TIME)
    }

    fn bury_the_dead(&mut self) {
        if self.used() > self.memory {
            self.last_borrowed = Some(Instant::now());
        }
        for mut member in std::mem::take(&mut self.members) {
            let now = Instant::now();
            if member.process.0.has_exited() {
                let said = member.process.0.errors();
                assert!(said.contains("aliquot: ending process"), "{said}");
                assert!(self.may_have_been_ended(member.seen_alive), "{said}");
            } else {
                member.seen_alive = now;
                self.members.push(member);
            }
        }
    }

    /// Makes a call that takes `mib`, and judges its result. Returns whether it got them.
    fn ask(&mut self, mib: u64, call: impl FnOnce(&mut Self) -> Option<u64>) -> bool {
        let (began, is_guaranteed) = (Instant::now(), self.used() + mib <= self.memory);
        if !is_guaranteed && self.habit == Habit::Careful {
            return false;
        }
        let result = call(self);
        if is_guaranteed {
            self.waits.push(began.elapsed());
        } else if self.habit == Habit::Greedy {
            self.last_borrowed = Some(Instant::now());
        }
        let claim = &self.claim;
        match result {
            None => assert!(self.may_have_been_ended(began), "{claim} was ended"),
            Some(0) => assert!(is_guaranteed || self.habit == Habit::Greedy),
            Some(OUT_OF_MEMORY) => assert!(!is_guaranteed, "{claim} ran out, for {mib} MiB"),
            Some(other) => panic!("{claim} got error {other}"),
        }
        result == Some(0)
    }

    fn start(&mut self) {
        let mut started = None;
        let has_context = self.ask(CONTEXT_MIB, |share| {
            let (process, result) = Process::try_start(share.container, "orders");
            started = Some(process);
            result
        });
        self.members
            .extend(started.filter(|_| has_context).map(|process| Member {
                process,
                held: Vec::new(),
                is_stopped: false,
                seen_alive: Instant::now(),
            }));
    }

    fn allocate(&mut self, at: usize, rng: &mut Rng) {
        let most = match self.habit {
            Habit::Greedy => self.members[at].process.order("free", 0).unwrap_or(0),
            _ => self.memory.saturating_sub(self.used()) + 256,
        };
        // These are multiples of a pool's step.
        let takes_all = self.habit == Habit::Greedy && rng.bool();
        let least = if takes_all { most / 32 } else { most / 64 };
        let mib = rng.u64(least..=most / 32).max(1) * 32;
        let kinds = ["linear", "pitched", "pooled", "virtual", "array", "graph"];
        let kind = rng.choice(kinds).unwrap();
        if self.ask(mib, |share| share.members[at].process.order(kind, mib)) && kind != "graph" {
            self.members[at].held.push(mib);
        }
    }

    /// Books as the allocator does: more before the resize, and less after it.
    fn resize(&mut self, shim: &Shim, gpu: &str, unbooked: &Mutex<u64>, rng: &mut Rng) {
        let mut unbooked = unbooked.lock().unwrap();
        let mib = rng.u64(2048..=(self.memory + *unbooked).min(2 * FIRST_MIB));
        let must_work = mib >= self.memory.min(self.used());
        match shim.resize_share(&self.claim, 0, gpu, self.habit.limits(mib)) {
            Ok(()) => {
                assert!(must_work || self.habit == Habit::Greedy);
                *unbooked = *unbooked + self.memory - mib;
                self.memory = mib;
            }
            Err(ResizeError::InUse { .. }) if !must_work => {}
            Err(error) => panic!("{} cannot go to {mib} MiB: {error}", self.claim),
        }
    }

    fn step(&mut self, rng: &mut Rng) {
        let at = rng.usize(..4);
        let Some(member) = self.members.get_mut(at) else {
            return self.start();
        };
        match rng.u32(..12) {
            0 => drop(self.members.remove(at)),
            1..=4 if member.is_stopped => {
                member.process.0.signal("CONT");
                member.is_stopped = false;
            }
            _ if member.is_stopped => {}
            1 => {
                member.process.0.signal("STOP");
                member.is_stopped = true;
            }
            2..=5 if member.held.pop().is_some() => {
                assert!(matches!(member.process.order("drop", 0), None | Some(0)));
            }
            _ => self.allocate(at, rng),
        }
    }
}

#[test]
fn fuzzed_neighbours_never_cost_a_claim_its_guarantee() {
    let check = |seed: &u64| {
        let gpu = h100();
        let limits = |index| Habit::of(index).limits(FIRST_MIB);
        let containers = Vec::from_iter((0..SHARES).map(|index| gpu.share(limits(index))));
        let unbooked = Mutex::new(bookable_mib() - SHARES * FIRST_MIB);
        let (shim, uuid) = (&gpu.shim, &gpu.uuid);
        let run = |index, container| {
            let mut rng = Rng::with_seed(seed.wrapping_add(index));
            let mut share = Share {
                claim: format!("claim-{index}"),
                container,
                habit: Habit::of(index),
                memory: FIRST_MIB,
                members: Vec::new(),
                last_borrowed: None,
                waits: Vec::new(),
            };
            for _ in 0..STEPS {
                match rng.u32(..10) {
                    0 => share.resize(shim, uuid, &unbooked, &mut rng),
                    _ => share.step(&mut rng),
                }
                thread::sleep(Duration::from_millis(rng.u64(..100)));
                share.bury_the_dead();
            }
            (share.waits, shim.take_reclaims(&share.claim, 0, uuid))
        };
        let (waits, reclaims): (Vec<_>, Vec<_>) = thread::scope(|scope| {
            let start = |(index, container)| scope.spawn(move || run(index, container));
            let threads = Vec::from_iter((0..).zip(&containers).map(start));
            threads.into_iter().map(|it| it.join().unwrap()).unzip()
        });
        let (waits, reclaims) = (waits.concat(), reclaims.iter().sum::<u64>());
        let (calls, longest) = (waits.len(), waits.iter().max().unwrap());
        println!("{calls} guaranteed calls, the longest {longest:.1?}; {reclaims} reclaims");
        assert!(*longest < LONGEST_WAIT);
        reclaims > 0
    };
    fuzz(2, |rng| rng.u64(..), check);
}
