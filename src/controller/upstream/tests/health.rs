//! Streaks and the order of addresses, against models that keep every result and count by hand.

use proptest::prelude::*;

use super::seeded;
use crate::controller::upstream::health::{HealthSummary, order};
use crate::dial::HealthState::{self, Healthy, Unhealthy, Unknown};
use crate::dial::{Stage, Streak};

fn naive_state(results: &[bool]) -> HealthState {
    let mut state = Unknown;
    for end in 1..=results.len() {
        let recent = &results[end.saturating_sub(64)..end];
        let passed = results[end - 1];
        let run = recent.iter().rev().take_while(|&&result| result == passed).count();
        let breakdowns = recent.windows(2).filter(|pair| pair == &[true, false]).count();
        let needed = [2, 2, 8, 16, 32][breakdowns.min(4)];
        if passed && (state == Unknown || run >= needed) {
            state = Healthy;
        } else if !passed && (state == Unknown || run >= 2 || breakdowns >= 3) {
            state = Unhealthy;
        }
    }
    state
}

/// Runs of equal results, because coin tosses would hardly ever make a long streak.
fn results() -> impl Strategy<Value = Vec<bool>> {
    let run =
        prop_oneof![(1..40_usize).prop_map(|n| vec![true; n]), (1..4_usize).prop_map(|n| vec![false; n])];
    prop::collection::vec(run, 0..12).prop_map(|runs| runs.concat())
}

fn summary() -> impl Strategy<Value = HealthSummary> {
    let states = prop::sample::select(vec![Healthy, Unknown, Unhealthy]);
    let stages =
        prop::sample::select(vec![None, None, Some(Stage::Tcp), Some(Stage::Login), Some(Stage::Identity)]);
    (states, 1..=5_u8, stages).prop_map(|(state, rank, failed_at)| {
        let is_other_controller = failed_at == Some(Stage::Identity);
        HealthSummary {
            state: if is_other_controller { Unhealthy } else { state },
            is_unsteady: false,
            rank,
            recovered_at: None,
            failed_at,
            is_other_controller,
        }
    })
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn streaks_agree_with_the_model(results in results()) {
        let mut streak = Streak::default();
        for &passed in &results {
            let before = streak.state();
            let change = streak.record(passed);
            prop_assert_eq!(change, Some(streak.state()).filter(|&after| after != before));
        }
        prop_assert_eq!(streak.state(), naive_state(&results));
    }

    #[test]
    fn steady_flapping_ends_the_changes(up in 1..12_usize, down in 1..4_usize) {
        let mut streak = Streak::default();
        let cycle = [vec![true; up], vec![false; down]].concat();
        let changes = cycle.repeat(50).into_iter().filter_map(|passed| streak.record(passed)).count();
        prop_assert!(changes <= 6, "{changes} changes");
        prop_assert_eq!(streak.state(), Unhealthy);
    }

    #[test]
    fn the_best_healthy_rank_leads_and_only_impostors_are_never_tried(all in prop::collection::vec(summary(), 0..8)) {
        let tried = order(&all);
        prop_assert!(tried.iter().all(|&index| !all[index].is_other_controller));
        let mut best: Option<usize> = None;
        for (index, summary) in all.iter().enumerate() {
            let works = summary.state == Healthy && summary.failed_at != Some(Stage::Login);
            if works && best.is_none_or(|best| summary.rank < all[best].rank) {
                best = Some(index);
            }
        }
        match best {
            Some(best) => prop_assert_eq!(tried[0], best),
            None => prop_assert_eq!(tried.len(), all.iter().filter(|summary| !summary.is_other_controller).count()),
        }
    }
}

#[test]
fn one_lost_check_changes_nothing_and_two_do() {
    let mut streak = Streak::default();
    let changes = [true, false, true, false, false].map(|passed| streak.record(passed));
    assert_eq!(changes, [Some(Healthy), None, None, None, Some(Unhealthy)]);
}
