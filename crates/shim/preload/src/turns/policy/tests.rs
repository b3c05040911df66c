//! Runs the policy against a model of a time-sliced GPU, a millisecond at a time.

use super::*;

const QUANTUM: u64 = SECOND;
const TURNS: Regime = Regime::Turns { quantum: QUANTUM };

/// A share whose processes launch a kernel whenever they may and have less than one queued.
#[derive(Clone)]
struct Tenant {
    share: Contender,
    processes: u64,
    kernel: u64,
    /// Whether it has anything to run at that many milliseconds.
    has_work: fn(u64) -> bool,
    /// Whether the share ignores the policy.
    is_stuck: bool,
    queued: u64,
    ran: u64,
}

fn tenant(compute: Option<u64>) -> Tenant {
    Tenant {
        share: Contender {
            compute,
            ..Contender::default()
        },
        processes: 1,
        kernel: MILLISECOND,
        has_work: |_| true,
        is_stuck: false,
        queued: 0,
        ran: 0,
    }
}

struct Outcome {
    /// The percentage of the time that each tenant got.
    percent: Vec<u64>,
    /// Milliseconds in which more than one ran.
    overlap: u64,
}

fn run(regime: Regime, tenants: &mut [Tenant]) -> Outcome {
    const MILLISECONDS: u64 = 100_000;
    let mut overlap = 0;
    for (id, tenant) in (0..).zip(&mut *tenants) {
        tenant.share.id = id;
    }
    for millisecond in 1..=MILLISECONDS {
        for index in 0..tenants.len() {
            let mut others: Vec<_> = tenants.iter().map(|tenant| tenant.share).collect();
            let me = others.remove(index);
            let (standing, is_open) = decide(regime, me, &others, millisecond * MILLISECOND);
            let tenant = &mut tenants[index];
            let is_open = is_open || tenant.is_stuck;
            let wants = (tenant.has_work)(millisecond) && tenant.queued < MILLISECOND;
            if wants && is_open {
                tenant.queued += tenant.kernel;
            }
            if !tenant.is_stuck {
                tenant.share.standing = standing;
            }
            tenant.share.waiting = wants && !is_open;
            tenant.share.busy = tenant.processes * u64::from(tenant.queued > 0);
        }
        overlap += u64::from(tenants.iter().filter(|t| t.share.busy > 0).count() > 1);
        // The time that one tenant leaves unused goes to the others.
        let mut left = MILLISECOND;
        for _ in 0..tenants.len() {
            let busy = tenants.iter().filter(|tenant| tenant.queued > 0);
            let slice = left / busy.map(|tenant| tenant.processes).sum::<u64>().max(1);
            for tenant in &mut *tenants {
                let done = (slice * tenant.processes).min(tenant.queued);
                tenant.queued -= done;
                tenant.ran += done;
                left -= done;
            }
        }
    }
    let percent = |tenant: &Tenant| (tenant.ran * 100 / MILLISECOND).div_ceil(MILLISECONDS);
    Outcome {
        percent: tenants.iter().map(percent).collect(),
        overlap,
    }
}

#[track_caller]
fn assert_split<const N: usize>(regime: Regime, mut tenants: [Tenant; N], expected: [u64; N]) {
    let percent = run(regime, &mut tenants).percent;
    let is_close = (percent.iter().zip(expected)).all(|(got, wanted)| got.abs_diff(wanted) <= 2);
    assert!(is_close, "got {percent:?}, expected {expected:?}");
}

#[test]
fn busy_shares_get_their_percentages() {
    for regime in [Regime::Shares, TURNS] {
        assert_split(regime, [30, 70].map(Some).map(tenant), [30, 70]);
        assert_split(regime, [5, 25, 70].map(Some).map(tenant), [5, 25, 70]);
    }
}

#[test]
fn time_that_nobody_booked_is_divided_in_proportion() {
    assert_split(Regime::Shares, [10, 30].map(Some).map(tenant), [25, 75]);
}

#[test]
fn shares_without_compute_divide_what_is_not_booked() {
    let tenants = [Some(60), None, None].map(tenant);
    assert_split(Regime::Shares, tenants, [60, 20, 20]);
}

#[test]
fn more_processes_or_longer_kernels_gain_nothing() {
    for (processes, kernel) in [(8, MILLISECOND), (1, 500 * MILLISECOND)] {
        let greedy = Tenant {
            processes,
            kernel,
            ..tenant(Some(30))
        };
        assert_split(Regime::Shares, [greedy, tenant(Some(70))], [30, 70]);
    }
}

#[test]
fn a_share_gets_the_time_that_its_neighbour_leaves_idle() {
    let half_time = Tenant {
        has_work: |millisecond| millisecond % 2000 < 1000,
        ..tenant(Some(70))
    };
    assert_split(Regime::Shares, [tenant(Some(30)), half_time], [65, 35]);
}

#[test]
fn the_gaps_between_a_neighbours_steps_are_no_way_round_a_debt() {
    let greedy = Tenant {
        kernel: 20 * MILLISECOND,
        ..tenant(Some(30))
    };
    let stepping = Tenant {
        has_work: |millisecond| millisecond % 40 > 2,
        ..tenant(Some(70))
    };
    let percent = run(Regime::Shares, &mut [greedy, stepping]).percent;
    assert!(percent[0] <= 33 && percent[1] >= 64, "{percent:?}");
}

#[test]
fn a_share_that_wakes_for_brief_requests_never_waits() {
    let (mut me, mut neighbour) = (tenant(Some(30)).share, tenant(Some(70)).share);
    neighbour.busy = 1;
    me.standing.updated = SECOND;
    for _ in 0..1000 {
        for (gap, busy) in [(20 * MILLISECOND, 1), (TICK, 0)] {
            let now = me.standing.updated + gap;
            me.busy = busy;
            let is_open;
            (me.standing, is_open) = decide(Regime::Shares, me, &[neighbour], now);
            assert!(is_open);
        }
    }
}

#[test]
fn a_neighbour_that_publishes_nonsense_harms_only_itself() {
    for word in [1, u64::MAX / 2, u64::MAX / 2 + 1, u64::MAX] {
        let mut broken = tenant(Some(70));
        broken.share.standing = Standing {
            updated: word,
            credit: word.cast_signed(),
            last_busy: word,
            waiting_since: word,
            holding_since: word,
        };
        for regime in [Regime::Shares, TURNS] {
            let mut tenants = [tenant(Some(30)), broken.clone()];
            let percent = run(regime, &mut tenants).percent;
            assert!(percent[0] >= 28, "{word}: {percent:?}");
        }
    }
}

#[test]
fn turns_never_overlap() {
    let outcome = run(TURNS, &mut [None; 3].map(tenant));
    assert_eq!(outcome.overlap, 0);
    assert!(outcome.percent.iter().all(|percent| *percent >= 32));
}

#[test]
fn an_idle_holder_gives_up_its_turn_early() {
    let brief = Tenant {
        has_work: |millisecond| millisecond % 1000 < 10,
        ..tenant(None)
    };
    // If the brief tenant kept its turn for whole quanta, its neighbour would get only half.
    assert!(run(TURNS, &mut [tenant(None), brief]).percent[0] > 85);
}

#[test]
fn a_holder_that_never_yields_cannot_starve_its_neighbour() {
    let mut stuck = tenant(None);
    stuck.is_stuck = true;
    stuck.share.standing.holding_since = 1;
    assert!(run(TURNS, &mut [tenant(None), stuck]).percent[0] > 40);
}
