//! When a grant counts as idle.

use std::time::{Duration, SystemTime};

use aliquot_gpu::Work;
use aliquot_shim::ShareUse;
use serde_json::{Value, from_value, json};

use super::history::History;
use super::record::Sighting;
use crate::checkpoint::Checkpoint;

const OWN_PID: u32 = 7;

/// One claim, whose requests have a timeout of 10 s.
struct Rig {
    checkpoint: Checkpoint,
    history: History,
    now: SystemTime,
}

fn request(kind: &str) -> Value {
    let mut request = json!({"name": "gpu", "gpus": {"GPU-0": {"memory": "1Gi"}},
        "sharing": {"timeSlicing": {"interval": "Default"}}, "idleTimeoutSeconds": 10});
    match kind {
        "whole" | "admin" => request[kind] = json!(true),
        "mig" => request["gpus"]["GPU-0"]["mig"] = json!({"profile": "1g", "start": 0, "size": 1}),
        "mps" => request["sharing"] = json!({"mps": {"audience": {"scope": ""}, "shmSize": "1Mi"}}),
        "patient" => request["idleTimeoutSeconds"] = json!(60),
        "untimed" => request["idleTimeoutSeconds"] = Value::Null,
        _ => assert_eq!(kind, "sliced"),
    }
    request
}

fn quiet() -> Sighting {
    let work = Work {
        seen_for: Duration::from_secs(14),
        ..Work::default()
    };
    Sighting {
        memory: Some(100),
        pids: vec![OWN_PID],
        is_starting: false,
        work: Some(work),
        shim: Some(ShareUse::default()),
    }
}

fn quiet_but(change: impl FnOnce(&mut Sighting)) -> Sighting {
    let mut sighting = quiet();
    change(&mut sighting);
    sighting
}

/// The driver credits this process with work.
fn busy(pid: u32) -> Sighting {
    quiet_but(|it| {
        let work = it.work.as_mut().unwrap();
        (work.is_busy, work.pids) = (true, [pid].into());
    })
}

fn with_shim(mut sighting: Sighting, change: impl FnOnce(&mut ShareUse)) -> Sighting {
    change(sighting.shim.as_mut().unwrap());
    sighting
}

impl Rig {
    fn new(kinds: &str) -> Self {
        let requests = Value::from_iter(kinds.split(' ').map(request));
        let grant =
            json!({"claim": {"namespace": "a", "name": "c", "uid": "c"}, "requests": requests});
        let claim = json!({"grantId": "g", "grant": grant, "phase": "Prepared"});
        let mut rig = Self {
            checkpoint: from_value(json!({"claims": {"c": claim}, "setups": {}})).unwrap(),
            history: History::default(),
            now: SystemTime::UNIX_EPOCH + Duration::from_secs(1000),
        };
        rig.see(0, &quiet());
        rig
    }

    /// Takes a sample after that many seconds. Returns whether the grant is idle then.
    fn see(&mut self, seconds: u64, sighting: &Sighting) -> bool {
        self.now += Duration::from_secs(seconds);
        (self.history).update(&self.checkpoint, |_| sighting.clone(), self.now);
        !self.history.idle_grants(&self.checkpoint).is_empty()
    }

    fn restart(&mut self) {
        let dir = tempfile::tempdir().unwrap();
        self.history.save(dir.path()).unwrap();
        self.history = History::load(dir.path());
        assert!(self.history.idle_grants(&self.checkpoint).is_empty());
    }
}

#[test]
fn a_grant_is_idle_once_each_of_its_requests_has_been_for_its_own_timeout() {
    for kind in ["sliced", "mps", "mig", "whole"] {
        let mut rig = Rig::new(kind);
        assert!(!rig.see(9, &quiet()) && rig.see(1, &quiet()) && rig.see(5, &quiet()));
        assert_eq!(
            json!(rig.history.idle_grants(&rig.checkpoint)),
            json!({"g": 1000})
        );
    }
    for (kinds, expected) in [
        ("sliced patient", Some(6)),
        ("sliced untimed", None),
        ("sliced admin", None),
    ] {
        let mut rig = Rig::new(kinds);
        assert_eq!((1..9).find(|_| rig.see(10, &quiet())), expected, "{kinds}");
    }
}

#[test]
fn any_sign_of_work_starts_the_time_anew_but_a_neighbours_work_does_not() {
    let launched = with_shim(quiet(), |it| it.last_launch = Some(SystemTime::UNIX_EPOCH));
    let unlimited = Sighting {
        shim: None,
        ..busy(8)
    };
    for (kind, sighting, is_work) in [
        ("sliced", busy(OWN_PID), true),
        ("sliced", busy(8), false),
        ("sliced", with_shim(busy(8), |it| it.is_old = true), true),
        ("sliced", launched.clone(), true),
        ("sliced", quiet_but(|it| it.memory = Some(200)), true),
        ("sliced", quiet_but(|it| it.is_starting = true), true),
        ("mps", busy(8), false),
        ("mps", launched, true),
        ("whole", unlimited.clone(), true),
        ("whole", busy(8), true),
        ("mig", unlimited, true),
    ] {
        let mut rig = Rig::new(kind);
        assert!(rig.see(10, &quiet()));
        assert_eq!(rig.see(2, &sighting), !is_work, "{kind}: {sighting:?}");
    }
}

#[test]
fn an_mps_clients_kernel_may_run_until_it_is_waited_for_or_the_gpu_is_quiet() {
    let after_launch = |sighting, is_unsynchronized| {
        with_shim(sighting, |it| {
            it.last_launch = Some(SystemTime::UNIX_EPOCH);
            it.is_unsynchronized = is_unsynchronized;
        })
    };
    let running = after_launch(busy(8), true);
    for (end, then) in [
        (after_launch(busy(8), false), after_launch(busy(8), false)),
        (after_launch(quiet(), true), running.clone()),
    ] {
        let mut rig = Rig::new("mps");
        assert!((0..5).all(|_| !rig.see(10, &running)));
        assert!(!rig.see(2, &end) && rig.see(8, &then));
    }
}

#[test]
fn nothing_is_idle_while_nothing_can_tell() {
    for blind in [
        quiet_but(|it| it.work = None),
        quiet_but(|it| it.memory = None),
        quiet_but(|it| it.work = Some(Work::default())),
    ] {
        let mut rig = Rig::new("mig");
        assert!(rig.see(10, &quiet()) && !rig.see(2, &blind), "{blind:?}");
        assert!(rig.see(2, &quiet()));
    }
}

#[test]
fn a_restart_keeps_the_idle_time_and_adds_only_what_the_driver_remembers_of_the_gap() {
    let remembering =
        |seconds| quiet_but(|it| it.work.as_mut().unwrap().seen_for = Duration::from_secs(seconds));
    let mut rig = Rig::new("whole");
    rig.see(6, &quiet());
    rig.restart();
    assert!(!rig.see(100, &remembering(3)) && rig.see(1, &quiet()));
    rig.restart();
    assert!(!rig.see(601, &quiet()) && !rig.see(9, &quiet()) && rig.see(1, &quiet()));

    let mut rig = Rig::new("sliced");
    rig.see(10, &quiet());
    rig.restart();
    let launched = with_shim(quiet(), |it| it.last_launch = Some(SystemTime::UNIX_EPOCH));
    assert!(!rig.see(100, &launched));
}

#[test]
fn the_peak_is_the_highest_figure_from_any_source_and_goes_only_with_its_share() {
    let (mut rig, dir) = (Rig::new("sliced"), tempfile::tempdir().unwrap());
    let peak = |rig: &Rig| {
        let share = super::share::Share::all(&rig.checkpoint).next().unwrap();
        rig.history.get(&share).unwrap().peak
    };
    rig.see(2, &quiet_but(|it| it.memory = Some(300)));
    rig.restart();
    rig.see(2, &quiet());
    assert_eq!(peak(&rig), Some(300));
    rig.see(2, &with_shim(quiet(), |it| it.peak = 400));
    assert_eq!(peak(&rig), Some(400));

    rig.history.save(dir.path()).unwrap();
    rig.checkpoint = Checkpoint::default();
    rig.see(2, &quiet());
    rig.history.save(dir.path()).unwrap();
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);
}
